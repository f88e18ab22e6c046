"""What each reader returns: labelled images as they are stored, not yet decoded, scaled or held back."""

import itertools
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import ClassVar

import numpy as np

from roboc_keras.data import batches, images
from roboc_keras.data.cache import cached, cached_value, checksum
from roboc_keras.data.dataset import Split
from roboc_keras.data.depth import Peak, require_within
from roboc_keras.data.images import Encoded, Shape
from roboc_keras.data.keys import pixel_keys
from roboc_keras.data.shapes import SURVEYED, chunk_rows

UNSPLIT = "all images"


class Pool(ABC):
    """The images of one stored split. `identity` and `state` name them in the cache."""

    NOMINAL_WHITE: ClassVar[int]
    identity: object
    state: object
    labels: np.ndarray
    paths: Sequence[str] | None = None

    @abstractmethod
    def natural_shape(self) -> Sequence[int]: ...

    @cached_property
    def keys(self) -> np.ndarray:
        return cached_value((self.identity, "keys"), self.state, self._keys)

    @cached_property
    def has_usual_range(self) -> bool:
        """Whether a sample holds only 8-bit images, or floats in [0, 1]. If so, `peak` is not needed."""
        return bool(cached_value((self.identity, "usual range"), self.state, self._has_usual_range))

    @cached_property
    def peak(self) -> Peak:
        value, is_float = cached_value((self.identity, "peak"), self.state, self._peak)
        return Peak(float(value), bool(is_float))

    def load(self, shape: Shape, white: float | None, split: str, chosen: np.ndarray) -> Split:
        """The images that the mask `chosen` selects, for use as `split`."""
        identity = self.identity, None if chosen.all() else split, shape
        state = self.state, white, checksum(chosen)
        pixels = cached(identity, state, int(chosen.sum()), lambda: self._pixels(shape, white, chosen))
        return Split(pixels, self.labels[chosen])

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
    ) -> "Source":
        def opener(pool: Pool) -> Callable[[], Pool]:
            return lambda: pool

        return cls(name, {split: opener(pool) for split, pool in pools.items()}, classes, class_names, named)


class FilePool(Pool):
    """Encoded images."""

    NOMINAL_WHITE = 65535
    _decoded_keys: np.ndarray | None = None

    @abstractmethod
    def _files(self) -> Iterable[Encoded]: ...

    @abstractmethod
    def _sample(self) -> Iterable[Encoded]: ...

    def _keys(self) -> np.ndarray:
        if self._decoded_keys is not None:
            return self._decoded_keys
        return np.fromiter(batches.each(images.key, self._files()), np.uint64)

    def _has_usual_range(self) -> bool:
        return not any(map(images.has_over_8_bits, self._sample()))

    def _peak(self) -> Peak:
        # Files of over 8 bits take precedence, since 8-bit files beside them say nothing about their range.
        return max(batches.each(images.peak, self._files()))[1]

    def _pixels(self, shape: Shape, white: float | None, chosen: np.ndarray) -> Iterator[np.ndarray]:
        keys = []
        for pixels, chunk_keys in batches.decoded(itertools.compress(self._files(), chosen), shape, white):
            keys.append(chunk_keys)
            yield pixels
        if chosen.all():
            self._decoded_keys = np.concatenate(keys)


class ArrayPool(Pool):
    """Images stored as numbers."""

    NOMINAL_WHITE = 255

    @abstractmethod
    def _chunks(self) -> Iterator[np.ndarray]:
        """The stored values, `(rows, H, W, C)` at a time."""

    def _keys(self) -> np.ndarray:
        return np.concatenate([pixel_keys(chunk) for chunk in self._chunks()])

    def _has_usual_range(self) -> bool:
        first = next(self._chunks())[:SURVEYED]
        return bool(first.max() > 1 if first.dtype == np.uint8 else _is_float(first) and 0 < first.max() <= 1)

    def _peak(self) -> Peak:
        return max(
            Peak(float(chunk.max(where=np.isfinite(chunk), initial=0)), _is_float(chunk))
            for chunk in self._chunks()
        )

    def _pixels(self, shape: Shape, white: float | None, chosen: np.ndarray) -> Iterator[np.ndarray]:
        start = 0
        for chunk in self._chunks():
            wanted = chosen[start : start + len(chunk)]
            start += len(chunk)
            if wanted.any():
                try:
                    pixels = _scaled(chunk if wanted.all() else chunk[wanted], white)
                except ValueError as error:
                    raise ValueError(f"Cannot use {self}: {error}.") from error
                yield from batches.converted(pixels, shape)


class MemoryPool(ArrayPool):
    """A split of a named set that was read whole."""

    has_usual_range = True

    def __init__(self, identity: object, split: Split) -> None:
        self.identity, self.split, self.labels = identity, split, split.labels
        self.state = checksum(split.images)

    def natural_shape(self) -> Sequence[int]:
        return self.split.images.shape[1:]

    @cached_property
    def keys(self) -> np.ndarray:
        """Not kept on disk, so that a named set at its own size needs no cache folder."""
        return self._keys()

    def load(self, shape: Shape, white: float | None, split: str, chosen: np.ndarray) -> Split:
        as_stored = shape == self.natural_shape() and white is None and chosen.all()
        return self.split if as_stored else super().load(shape, white, split, chosen)

    def _chunks(self) -> Iterator[np.ndarray]:
        return batches.sliced(self.split.images, chunk_rows(self.natural_shape()))


def _is_float(values: np.ndarray) -> bool:
    return values.dtype.kind in "fb"


def _scaled(values: np.ndarray, white: float | None) -> np.ndarray:
    """uint8 where the values are levels from 0 to 255, else float32 in [0, 1]."""
    if values.dtype == np.uint8 and (white is None or white >= 255):
        return values
    white = white or 1
    require_within(values, white)
    if white == 255 and not _is_float(values):
        return values.astype(np.uint8)
    pixels = values.astype(np.float32, copy=False)
    return pixels if white == 1 else pixels / np.float32(white)
