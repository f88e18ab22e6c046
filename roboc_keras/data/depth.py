"""Which stored value is white. A 16-bit file or a float array does not say how much of its range is used."""

from typing import NamedTuple

import numpy as np

REMEDY = "Give the value that stands for white as --max_value (`max_value` in Python)"
ROUNDING = 1e-5
"""Resizing or scaling can leave floats outside their range by this share of it."""
_SENSOR_WHITES = (2**10 - 1, 2**12 - 1, 2**14 - 1)


class Peak(NamedTuple):
    """The highest value among some images, and whether they are stored as floats."""

    value: float
    is_float: bool

    def fits_under(self, white: float) -> bool:
        """Whether these images may be the darker part of a set that runs to `white`."""
        return white / 16 < self.value <= white


def inferred_white(peak: Peak, subject: str) -> float:
    """The white of the usual range (1, 255, or 10 to 16 bits) that `peak` points to. Raises if unclear."""
    value = peak.value / (1 + ROUNDING) if peak.is_float else peak.value
    if value <= 1:
        return 1
    if (127 if peak.is_float else 16) < value <= 255:
        return 255
    for white in _SENSOR_WHITES:
        if 7 / 8 * white <= value <= white:
            return white
    if _SENSOR_WHITES[-1] < value <= 65535:
        return 65535
    raise ValueError(
        f"The values in {subject} reach {peak.value:g}, which is not plainly 0 to 1, 0 to 255, or 10, 12, 14 "
        f"or 16 bits. {REMEDY}, such as 4095 for 12 bits."
    )


def within(values: np.ndarray, white: float) -> np.ndarray:
    """`values`, checked to lie from 0 to `white`. Rounding errors beyond that are clipped."""
    low, high = float(values.min()), float(values.max())
    if not np.isfinite([low, high]).all():
        raise ValueError("it holds NaN or infinite values")
    slack = ROUNDING * white if values.dtype.kind == "f" else 0
    if low < -slack or high > white + slack:
        remedy = "Undo any standardisation, so that 0 is black" if low < -slack else REMEDY
        raise ValueError(f"its values run from {low:.8g} to {high:.8g}, outside 0 to {white:g}. {remedy}")
    return values.clip(0, white) if low < 0 or high > white else values
