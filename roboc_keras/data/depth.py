"""Which stored value is white. A 16-bit file or a float array does not say how much of its range is used."""

from typing import NamedTuple

import numpy as np

REMEDY = "Give the value that stands for white as --max_value (`max_value` in Python)"
_SENSOR_WHITES = (2**10 - 1, 2**12 - 1, 2**14 - 1)


class Peak(NamedTuple):
    """The highest value among some images, and whether they are stored as floats."""

    value: float
    is_float: bool

    def suits(self, white: float) -> bool:
        """Whether these images may be the darker part of a set that runs to `white`."""
        return white / 16 < self.value <= white


def inferred_white(peak: Peak, subject: str) -> float:
    """The white of the usual range (1, 255, or 10 to 16 bits) that `peak` points to. Raises if unclear."""
    if peak.value <= 1:
        return 1
    if (127 if peak.is_float else 16) < peak.value <= 255:
        return 255
    for white in _SENSOR_WHITES:
        if 7 / 8 * white <= peak.value <= white:
            return white
    if _SENSOR_WHITES[-1] < peak.value <= 65535:
        return 65535
    raise ValueError(
        f"The values in {subject} reach {peak.value:g}, which is not plainly 0 to 1, 0 to 255, or 10, 12, 14 "
        f"or 16 bits. {REMEDY}, such as 4095 for 12 bits."
    )


def require_within(values: np.ndarray, white: float) -> None:
    low, high = float(values.min()), float(values.max())
    if not np.isfinite([low, high]).all():
        raise ValueError("it holds NaN or infinite values")
    if low < 0 or high > white:
        remedy = "Undo any standardisation, so that 0 is black" if low < 0 else REMEDY
        raise ValueError(f"its values run from {low:.8g} to {high:.8g}, outside 0 to {white:g}. {remedy}")
