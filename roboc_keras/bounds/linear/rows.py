"""Linear functions of one value of a network, many at a time."""

import math
from dataclasses import dataclass
from functools import cached_property

import numpy as np

Shape = tuple[int, ...]


@dataclass(frozen=True)
class Rows:
    """Coefficients on a value of `shape`, in float32. They are never changed in place.

    Without `corners`, `values` is `(rows, *shape)`. With them, the value is an image and each row is zero
    outside a patch: `values` is `(rows, height, width, channels)`, and `corners` holds each patch's top and
    left. Where a patch overhangs the image, its coefficients are zero.
    """

    values: np.ndarray
    shape: Shape
    corners: np.ndarray | None = None

    @classmethod
    def of_units(cls, shape: Shape, units: np.ndarray, signs: np.ndarray | float = 1.0) -> Rows:
        """A row for each flat index in `units`, which is its sign there and zero elsewhere."""
        width = shape[-1] if len(shape) == 3 else math.prod(shape)
        positions, columns = np.divmod(units, width)
        values = np.zeros((len(units), width), np.float32)
        values[np.arange(len(units)), columns] = signs
        if len(shape) != 3:
            return cls(values.reshape(-1, *shape), shape)
        return cls(values[:, None, None], shape, np.stack(np.divmod(positions, shape[1]), axis=1))

    @classmethod
    def of_patches(cls, values: np.ndarray, shape: Shape, corners: np.ndarray) -> Rows:
        """Takes over `values`, and clears what overhangs the image."""
        rows = cls(values, shape, corners)
        for axis, coordinates in enumerate(rows._coordinates):
            values.swapaxes(1, axis + 1)[(coordinates < 0) | (coordinates >= shape[axis])] = 0
        return rows.whole() if values[0].size >= math.prod(shape) else rows

    def __len__(self) -> int:
        return len(self.values)

    def __getitem__(self, kept: np.ndarray) -> Rows:
        return Rows(self.values[kept], self.shape, None if self.corners is None else self.corners[kept])

    def __add__(self, other: Rows) -> Rows:
        if self.corners is None or other.corners is None or np.ptp(self.corners - other.corners, 0).any():
            return Rows(self.whole().values + other.whole().values, self.shape)
        shifts = np.array([[0, 0], other.corners[0] - self.corners[0]])
        starts = shifts - shifts.min(axis=0)
        ends = starts + np.array([self.values.shape[1:3], other.values.shape[1:3]])
        values = np.zeros((len(self), *ends.max(axis=0), self.shape[-1]), np.float32)
        for rows, (top, left), (bottom, right) in zip((self, other), starts, ends, strict=True):
            values[:, top:bottom, left:right] += rows.values
        return Rows.of_patches(values, self.shape, self.corners + shifts.min(axis=0))

    def with_values(self, values: np.ndarray) -> Rows:
        return Rows(values, self.shape, self.corners)

    def whole(self) -> Rows:
        """The same rows without patches."""
        if self.corners is None:
            return self
        (down, across), (height, width, channels) = self._coordinates, self.shape
        inside = ((down >= 0) & (down < height))[:, :, None] & ((across >= 0) & (across < width))[:, None]
        values = np.zeros((len(self), height * width, channels), np.float32)
        values[np.nonzero(inside)[0], self._positions[inside]] = self.values[inside]
        return Rows(values.reshape(-1, *self.shape), self.shape)

    def aligned(self, table: np.ndarray) -> np.ndarray:
        """The entries of `table`, which has `shape`, arranged so that they broadcast against `values`."""
        if self.corners is None:
            return table
        return table.reshape(-1, self.shape[-1]).take(self._positions, axis=0)

    def dot(self, table: np.ndarray, values: np.ndarray | None = None) -> np.ndarray:
        """Each row's product with `table`. Other `values` of the same layout may stand in for the rows."""
        flat = (self.values if values is None else values).reshape(len(self), -1)
        if self.corners is None:
            return flat @ table.ravel()
        return np.vecdot(flat, self.aligned(table).reshape(flat.shape))

    @cached_property
    def _coordinates(self) -> list[np.ndarray]:
        """For each patch, the image's rows and its columns that it covers."""
        assert self.corners is not None
        return [self.corners[:, axis, None] + np.arange(self.values.shape[axis + 1]) for axis in (0, 1)]

    @cached_property
    def _positions(self) -> np.ndarray:
        """The flat pixel under each entry of each patch; for an overhang, the nearest one."""
        (down, across), (height, width, _) = self._coordinates, self.shape
        return down.clip(0, height - 1)[:, :, None] * width + across.clip(0, width - 1)[:, None]
