"""Which height, width and channels a dataset is loaded with."""

import numbers
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from roboc_keras.data.images import Shape, check_pixels

SURVEYED = 200
"""How many images are looked at to choose the default shape and the range of values."""
MOST_CHUNK_ROWS = 2048
_LONGEST_KEPT_SIDE = 512
_LONGEST_CHOSEN_SIDE = 128
_CHUNK_BYTES = 2**23


@dataclass(frozen=True)
class Request:
    """What the caller asked for. None leaves the choice to the data."""

    size: tuple[int, int] | None = None
    channels: int | None = None

    @classmethod
    def of(cls, image_size: Any, channels: Any) -> Request:
        if channels is not None and not _is_count(channels):
            raise ValueError(f"channels must be a whole number such as 1 or 3, not {channels!r}.")
        sides = [image_size] * 2 if np.ndim(image_size) == 0 else list(image_size)
        if sides == [None, None]:
            return cls(None, channels and int(channels))
        if len(sides) != 2 or not all(map(_is_count, sides)):
            raise ValueError(f"image_size must be (height, width), both at least 1, not {image_size!r}.")
        height, width = map(int, sides)
        check_pixels(height, width, "image_size")
        return cls((height, width), channels and int(channels))

    def shape(self, natural: Callable[[], Sequence[int]]) -> Shape:
        """The shape asked for, with any gap filled from the data's `natural()` one."""
        if self.size and self.channels:
            return (*self.size, self.channels)
        height, width, channels = map(int, natural())
        return (*(self.size or (height, width)), self.channels or channels)


def typical_shape(shapes: Sequence[Shape]) -> Shape:
    """The size that the images share; or their median size, made small, if they differ or are large."""
    sizes = np.array(shapes)[:, :2]
    size = np.median(sizes, axis=0)
    if (sizes != size).any() or size.max() > _LONGEST_KEPT_SIDE:
        size *= min(1, _LONGEST_CHOSEN_SIDE / size.max())
    height, width = (max(1, round(side)) for side in size)
    return height, width, max(shape[2] for shape in shapes)


def chunk_rows(*shapes: Sequence[int]) -> int:
    """How many images of the largest of these shapes to handle at a time."""
    return int(np.clip(_CHUNK_BYTES // max(np.prod(shape) for shape in shapes), 1, MOST_CHUNK_ROWS))


def _is_count(value: Any) -> bool:
    return isinstance(value, numbers.Integral) and int(value) >= 1
