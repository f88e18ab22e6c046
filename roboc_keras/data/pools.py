"""What each reader returns: labelled images as they are stored, not yet decoded, scaled or held back.

A *pool* is the images of one stored split. Data without splits is one pool, which is divided later.
"""

import itertools
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any, ClassVar

import numpy as np

from roboc_keras.data import batches, images
from roboc_keras.data.cache import cached, cached_value, checksum
from roboc_keras.data.dataset import Split
from roboc_keras.data.depth import Peak, within
from roboc_keras.data.images import Encoded, Shape
from roboc_keras.data.keys import pixel_keys
from roboc_keras.data.shapes import MOST_CHUNK_ROWS, SURVEYED, chunk_rows

UNSPLIT = "all images"


class Pool(ABC):
    """For the cache, `identity` says which images these are, and `state` changes whenever they do."""

    NOMINAL_WHITE: ClassVar[int]
    """The white that runs without a sketch assumed for integers."""
    identity: object
    state: object
    labels: np.ndarray
    paths: Sequence[str] | None = None
    _keys_from_loading: np.ndarray | None = None
    """Loading every image gives the keys too, which spares a second pass."""

    @abstractmethod
    def natural_shape(self) -> Sequence[int]: ...

    @cached_property
    def keys(self) -> np.ndarray:
        known = self._keys_from_loading
        return self._cached("keys", self._keys if known is None else lambda: known)

    @cached_property
    def has_usual_range(self) -> bool:
        """Whether a sample holds only 8-bit images, or floats in [0, 1]. If so, `peak` is not needed."""
        return bool(self._cached("usual range", self._has_usual_range))

    @cached_property
    def peak(self) -> Peak:
        value, is_float = self._cached("peak", self._peak)
        return Peak(float(value), bool(is_float))

    def load(self, shape: Shape, white: float | None, split: str, chosen: np.ndarray) -> Split:
        """The images that the mask `chosen` selects, for use as `split`."""
        identity = self.identity, None if chosen.all() else split, shape
        state = self.state, white, checksum(chosen)
        pixels = cached(identity, state, int(chosen.sum()), lambda: self._pixels(shape, white, chosen))
        return Split(pixels, self.labels[chosen])

    def _cached(self, name: str, compute: Callable[[], Any]) -> np.ndarray:
        return cached_value((self.identity, name), self.state, compute)

    @abstractmethod
    def _keys(self) -> np.ndarray: ...

    @abstractmethod
    def _has_usual_range(self) -> bool: ...

    @abstractmethod
    def _peak(self) -> Peak: ...

    @abstractmethod
    def _pixels(self, shape: Shape, white: float | None, chosen: np.ndarray) -> Iterator[np.ndarray]: ...


@dataclass(frozen=True)
class Source:
    """A dataset as it is stored.

    `pools` has a function that opens each split, so that only the needed ones are read. Data without splits
    has the one key `UNSPLIT`.
    """

    name: str
    pools: Mapping[str, Callable[[], Pool]]
    classes: int
    class_names: Sequence[str] | None
    named: bool = False
    labels_are_outputs: bool = False

    @classmethod
    def opened(
        cls,
        name: str,
        pools: Mapping[str, Pool],
        classes: int,
        class_names: Sequence[str] | None,
        named: bool = False,
    ) -> Source:
        return cls(
            name, {split: partial(pools.__getitem__, split) for split in pools}, classes, class_names, named
        )

    @classmethod
    def in_memory(cls, name: str, splits: Mapping[str, Split], class_names: Sequence[str]) -> Source:
        """A named set that was read whole."""
        pools = {split: MemoryPool((name, split), data) for split, data in splits.items()}
        return cls.opened(name, pools, len(class_names), class_names, named=True)


class FilePool(Pool):
    """Encoded images."""

    NOMINAL_WHITE = 65535

    @abstractmethod
    def _files(self) -> Iterable[Encoded]: ...

    @abstractmethod
    def _sample(self) -> Iterable[Encoded]: ...

    def _keys(self) -> np.ndarray:
        return np.fromiter(batches.each(images.key, self._files()), np.uint64)

    def _has_usual_range(self) -> bool:
        return not any(map(images.has_over_8_bits, self._sample()))

    def _peak(self) -> Peak:
        # If any file has over 8 bits, only such files count: 8-bit ones say nothing about their range.
        return max(batches.each(images.peak, self._files()))[1]

    def _pixels(self, shape: Shape, white: float | None, chosen: np.ndarray) -> Iterator[np.ndarray]:
        keys = []
        for pixels, chunk_keys in batches.decoded(itertools.compress(self._files(), chosen), shape, white):
            keys.append(chunk_keys)
            yield pixels
        if chosen.all():
            self._keys_from_loading = np.concatenate(keys)


class ArrayPool(Pool):
    """Images stored as numbers."""

    NOMINAL_WHITE = 255

    @abstractmethod
    def _read(self, rows: int) -> Iterator[np.ndarray]:
        """The stored values, `(rows, H, W, C)` at a time."""

    def _chunks(self, most: int = MOST_CHUNK_ROWS) -> Iterator[np.ndarray]:
        return self._read(min(chunk_rows(self.natural_shape()), most))

    def _keys(self) -> np.ndarray:
        return np.concatenate([pixel_keys(chunk) for chunk in self._chunks()])

    def _has_usual_range(self) -> bool:
        first = next(self._chunks(SURVEYED))[:SURVEYED]
        return bool(first.max() > 1 if first.dtype == np.uint8 else _is_float(first) and 0 < first.max() <= 1)

    def _peak(self) -> Peak:
        return max(
            Peak(float(chunk.max(where=np.isfinite(chunk), initial=0)), _is_float(chunk))
            for chunk in self._chunks()
        )

    def _pixels(self, shape: Shape, white: float | None, chosen: np.ndarray) -> Iterator[np.ndarray]:
        start, keys, is_whole = 0, [], chosen.all()
        for chunk in self._chunks():
            if is_whole:
                keys.append(pixel_keys(chunk))
            wanted = chosen[start : start + len(chunk)]
            start += len(chunk)
            if wanted.any():
                try:
                    pixels = _scaled(chunk if wanted.all() else chunk[wanted], white)
                except ValueError as error:
                    raise ValueError(f"Cannot use {self}: {error}.") from error
                yield from batches.converted(pixels, shape)
        if is_whole:
            self._keys_from_loading = np.concatenate(keys)


class MemoryPool(ArrayPool):
    """A split of a named set that was read whole."""

    has_usual_range = True

    def __init__(self, identity: object, split: Split) -> None:
        self.identity, self.split, self.labels = identity, split, split.labels
        self.state = checksum(split.images)

    def natural_shape(self) -> Sequence[int]:
        return self.split.images.shape[1:]

    def load(self, shape: Shape, white: float | None, split: str, chosen: np.ndarray) -> Split:
        as_stored = shape == self.natural_shape() and white is None and chosen.all()
        return self.split if as_stored else super().load(shape, white, split, chosen)

    def _cached(self, name: str, compute: Callable[[], Any]) -> np.ndarray:
        """Nothing is kept on disk, so that a named set at its own size needs no cache folder."""
        return np.asarray(compute())

    def _read(self, rows: int) -> Iterator[np.ndarray]:
        return batches.sliced(self.split.images, rows)


def _is_float(values: np.ndarray) -> bool:
    return values.dtype.kind in "fb"


def _scaled(values: np.ndarray, white: float | None) -> np.ndarray:
    """uint8 where the values are levels from 0 to 255, else float32 in [0, 1]."""
    if values.dtype == np.uint8 and (white is None or white >= 255):
        return values
    white = white or 1
    values = within(values, white)
    if white == 255 and not _is_float(values):
        return values.astype(np.uint8)
    pixels = values.astype(np.float32, copy=False)
    return pixels if white == 1 else pixels / np.float32(white)
