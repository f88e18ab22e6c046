"""Linear maps without a constant. Each takes values forwards and rows of coefficients backwards."""

import abc
import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
from scipy import sparse

from roboc_keras.bounds.linear.rows import Rows, Shape

_FEW_CHANNELS = 4


@dataclass(frozen=True, eq=False)
class Map(abc.ABC):
    """From values of the shape `source` to those of `target`."""

    kernel: np.ndarray
    source: Shape
    target: Shape

    @abc.abstractmethod
    def __call__(self, values: np.ndarray) -> np.ndarray:
        """`(batch, *source)` to `(batch, *target)`."""

    @abc.abstractmethod
    def transposed(self, rows: Rows) -> Rows:
        """The same functions as `rows`, written on the source."""

    @property
    def readers(self) -> int:
        """The most results that one input enters: the length of the sums in `transposed`."""
        return 1

    @property
    def products(self) -> int:
        """The multiplications of `transposed` for each coefficient."""
        return 1

    @cached_property
    def absolute(self) -> Map:
        return replace(self, kernel=abs(self.kernel))


class Scale(Map):
    """An elementwise product. The kernel is a scalar or has the value's shape."""

    def __call__(self, values: np.ndarray) -> np.ndarray:
        return values * self.kernel

    def transposed(self, rows: Rows) -> Rows:
        if self.kernel.ndim:
            return rows.with_values(rows.values * rows.aligned(self.kernel))
        return rows if self.kernel == 1 else rows.with_values(rows.values * self.kernel)


class Reshape(Map):
    """Its kernel is unused."""

    def __call__(self, values: np.ndarray) -> np.ndarray:
        return values.reshape(-1, *self.target)

    def transposed(self, rows: Rows) -> Rows:
        return Rows(rows.whole().values.reshape(-1, *self.source), self.source)


class Sparse(Map):
    """The kernel is a sparse matrix from the flattened source to the flattened target."""

    @classmethod
    def copying(cls, origins: np.ndarray, source: Shape) -> Sparse:
        """Each result is the input at its flat index in `origins`, or zero if that is negative."""
        (results,) = np.nonzero(origins.ravel() >= 0)
        entries = np.ones(len(results), np.float32), (results, origins.ravel()[results])
        return cls(sparse.csr_array(entries, (origins.size, math.prod(source))), source, origins.shape)

    def __call__(self, values: np.ndarray) -> np.ndarray:
        return (self.kernel @ values.reshape(len(values), -1).T).T.reshape(-1, *self.target)

    def transposed(self, rows: Rows) -> Rows:
        values = rows.whole().values.reshape(len(rows), -1) @ self.kernel
        return Rows(values.reshape(-1, *self.source), self.source)

    @cached_property
    def readers(self) -> int:
        return int((self.kernel != 0).sum(axis=0).max())


class Dense(Map):
    """Along the last axis."""

    def __call__(self, values: np.ndarray) -> np.ndarray:
        return _product(values, self.kernel)

    def transposed(self, rows: Rows) -> Rows:
        return Rows(_product(rows.values, self._backwards), self.source, rows.corners)

    @property
    def readers(self) -> int:
        return self.kernel.shape[1]

    @property
    def products(self) -> int:
        return self.kernel.shape[0]

    @cached_property
    def _backwards(self) -> np.ndarray:
        return np.ascontiguousarray(self.kernel.T)


@dataclass(frozen=True, eq=False)
class Window(Map):
    """A convolution of images. A kernel of just `(height, width)` treats each channel alone, as pooling does.

    The first window starts at the pixel `origin`, which padding makes negative. Beyond the image lie zeros.
    """

    strides: tuple[int, ...] = (1, 1)
    origin: tuple[int, ...] = (0, 0)
    dilation: tuple[int, ...] = (1, 1)

    def __call__(self, values: np.ndarray) -> np.ndarray:
        frame, image, read = self._frame(len(values), values.dtype)
        frame[image] = values
        taps = [frame[read][pixels] for _, pixels in self._taps(self.target[:2])]
        if self.kernel.ndim == 2:
            return np.sum([tap * weight for tap, weight in zip(taps, self.kernel.flat, strict=True)], axis=0)
        return _product(np.concatenate(taps, axis=-1), self.kernel.reshape(-1, self.target[-1]))

    def transposed(self, rows: Rows) -> Rows:
        if rows.corners is None:
            frame, image, read = self._frame(len(rows), np.dtype(np.float32))
            self._spread(rows.values, frame[read])
            return Rows(np.ascontiguousarray(frame[image]), self.source)
        patches = np.zeros((len(rows), *self._extent(rows.values.shape[1:3]), self.source[-1]), np.float32)
        self._spread(rows.values, patches)
        return Rows.of_patches(patches, self.source, rows.corners * self.strides + self.origin)

    @property
    def readers(self) -> int:
        return self.kernel.size // (1 if self.kernel.ndim == 2 else self.source[-1])

    @property
    def products(self) -> int:
        return math.prod(self.kernel.shape[:3])

    def _spread(self, values: np.ndarray, onto: np.ndarray) -> None:
        """Add the share of each coefficient to the pixels that its window reads."""
        if self.kernel.ndim == 2:
            for tap, pixels in self._taps(values.shape[1:3]):
                onto[pixels] += values * self.kernel[tap]
            return
        if self.source[-1] <= _FEW_CHANNELS:
            self._spread_by_planes(values, onto)
            return
        shares = _product(values, self._backwards).reshape(*values.shape[:3], *self.kernel.shape[:3])
        if values.shape[1:3] == (1, 1):
            onto[:, :: self.dilation[0], :: self.dilation[1]] = shares[:, 0, 0]
            return
        for tap, pixels in self._taps(values.shape[1:3]):
            onto[pixels] += shares[:, :, :, tap[0], tap[1]]

    def _spread_by_planes(self, values: np.ndarray, onto: np.ndarray) -> None:
        """Channels first: NumPy is slow where its innermost loop has only a pixel's colours to add."""
        shares = self._backwards.astype(values.dtype, copy=False).T @ values.reshape(-1, self.target[-1]).T
        shares = shares.reshape(*self.kernel.shape[:3], *values.shape[:3])
        planes = np.zeros((self.source[-1], *onto.shape[:3]), onto.dtype)
        for tap, pixels in self._taps(values.shape[1:3]):
            planes[:, *pixels] += shares[tap]
        onto[...] = np.moveaxis(planes, 0, -1)

    def _taps(self, results: Shape) -> Iterator[tuple[Shape, tuple[slice, ...]]]:
        """Each position in the kernel, and the pixels that it reads for a block of `results`."""
        for tap in np.ndindex(self.kernel.shape[:2]):
            axes = zip(tap, self.dilation, self.strides, results, strict=True)
            yield tap, (slice(None), *(slice(t * d, t * d + (n - 1) * s + 1, s) for t, d, s, n in axes))

    def _extent(self, results: Shape) -> list[int]:
        """The height and width that a block of `results` reads."""
        axes = zip(self.kernel.shape[:2], self.dilation, self.strides, results, strict=True)
        return [(n - 1) * s + (k - 1) * d + 1 for k, d, s, n in axes]

    def _frame(self, count: int, dtype: np.dtype) -> tuple[np.ndarray, tuple[slice, ...], tuple[slice, ...]]:
        """Zeros that hold both the image and all that the windows read, and where those two lie in them."""
        axes = list(zip(self.origin, self.source[:2], self._extent(self.target[:2]), strict=True))
        image = [slice(max(-origin, 0), max(-origin, 0) + size) for origin, size, _ in axes]
        read = [slice(max(origin, 0), max(origin, 0) + extent) for origin, _, extent in axes]
        size = [max(first.stop, second.stop) for first, second in zip(image, read, strict=True)]
        return np.zeros((count, *size, self.source[-1]), dtype), (slice(None), *image), (slice(None), *read)

    @cached_property
    def _backwards(self) -> np.ndarray:
        return np.ascontiguousarray(self.kernel.reshape(-1, self.target[-1]).T)


def _product(values: np.ndarray, matrix: np.ndarray) -> np.ndarray:
    """`values @ matrix`. It skips the columns of dead units, which in a certified network are the most."""
    flat = values.reshape(-1, len(matrix))
    if matrix.size > 2**12 and (used := flat.any(axis=0)).mean() < 0.7:
        flat, matrix = flat.compress(used, axis=1), matrix[used]
    return (flat @ matrix.astype(flat.dtype, copy=False)).reshape(*values.shape[:-1], matrix.shape[1])
