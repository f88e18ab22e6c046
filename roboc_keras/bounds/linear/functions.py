"""Activations between two lines. The lines hold for the results that float32 gives."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import tensorflow as tf

from roboc_keras.bounds import intervals, rounding
from roboc_keras.forward.execution import apply
from roboc_keras.network import operations as ops


class Lines(NamedTuple):
    """lower_slope · z + lower_offset ≤ f(z) ≤ upper_slope · z + upper_offset, for each unit.

    The lower line also holds with any slope from `least_slope` to `most_slope`.
    """

    lower_slope: np.ndarray
    lower_offset: np.ndarray
    upper_slope: np.ndarray
    upper_offset: np.ndarray
    least_slope: np.ndarray
    most_slope: np.ndarray

    @property
    def flattest_slope(self) -> np.ndarray:
        """A network that was trained under intervals has learnt to be bounded well with these."""
        return np.clip(0, self.least_slope, self.most_slope)


@dataclass(frozen=True, eq=False)
class Kink:
    """z where it is positive, and `slope` · z elsewhere. The slope is a scalar, or one for each unit."""

    slope: np.ndarray
    is_piecewise_linear = True

    def __call__(self, z: np.ndarray) -> np.ndarray:
        return np.maximum(z, 0) + self.slope * np.minimum(z, 0) if self.slope.any() else np.maximum(z, 0)

    def of_units(self, units: np.ndarray) -> Kink:
        """The function of the units with these flat indices."""
        return Kink(self.slope.ravel()[units]) if self.slope.ndim else self

    def image(self, lower: np.ndarray, upper: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        if not self.slope.any():
            return self(lower), self(upper)
        values, error = self(np.stack([lower, np.clip(0, lower, upper), upper])), self._error(lower)
        return values.min(axis=0) - error, values.max(axis=0) + error

    def bends(self, lower: np.ndarray, upper: np.ndarray) -> np.ndarray:
        """Whether the function is not linear between the ends."""
        return (lower < 0) & (upper > 0)

    def cut(self, lower: np.ndarray, upper: np.ndarray) -> np.ndarray:
        """Where to divide each range in which the function bends."""
        return np.zeros_like(lower)

    def lines(self, lower: np.ndarray, upper: np.ndarray) -> Lines:
        """The chord on one side. On the other, the branch that covers more of the range."""
        below, above = np.maximum(-lower, 0), np.maximum(upper, 0)
        share = above / np.maximum(above + below, np.finfo(lower.dtype).tiny)
        most = (above > 0).astype(lower.dtype)
        least, branch, height = most * (below == 0), most * (above > below), below * share
        if not self.slope.any():
            return Lines(branch, np.zeros_like(share), share, height, least, most)
        # The function is slope · z + (1 - slope) · relu(z), which is concave for a slope above 1.
        slope = self.slope.astype(lower.dtype)
        chord, branch, least, most = (slope + (1 - slope) * s for s in (share, branch, least, most))
        height, error, convex = (1 - slope) * height, self._error(lower), slope <= 1
        return Lines(
            np.where(convex, branch, chord),
            np.minimum(height, 0) - error,
            np.where(convex, chord, branch),
            np.maximum(height, 0) + error,
            np.where(convex, least, chord),
            np.where(convex, most, chord),
        )

    def _error(self, lower: np.ndarray) -> np.ndarray:
        return rounding.gamma(0) * (1 + abs(self.slope)) * np.maximum(-lower, 0) + rounding.TINY


_REACH = 8.0
_SEGMENTS = 8
_CURVES = {  # The last three fields of a `Curve`.
    "elu": ((0.0,), 1.0, 4e-4),
    "gelu": ((), 0.8, 1e-6),
    "hard_sigmoid": ((-3.0, 3.0), 0.0, 0.0),
    "hard_silu": ((-3.0, 3.0), 0.34, 0.0),
    "hard_tanh": ((-1.0, 1.0), 0.0, 0.0),
    "mish": ((), 0.65, 3e-3),
    "selu": ((0.0,), 1.76, 6e-4),
    "sigmoid": ((), 0.1, 4e-4),
    "silu": ((), 0.5, 3e-3),
    "softplus": ((), 0.25, 4e-4),
    "softsign": ((), 2.0, 0.12),
    "tanh": ((), 0.77, 1e-6),
}


@dataclass(frozen=True)
class Curve:
    """Any other activation, with the methods of `Kink`. Its lines are fitted to samples of it.

    Attributes:
        kinks: Where the slope jumps.
        curvature: A bound on |f''| elsewhere, which limits what the function does between two samples.
        tail: How far it strays from any of its chords beyond ±8.
    """

    operation: ops.Operation
    kinks: tuple[float, ...]
    curvature: float
    tail: float

    @property
    def is_piecewise_linear(self) -> bool:
        return not self.curvature

    def __call__(self, z: np.ndarray) -> np.ndarray:
        return apply(self.operation, tf.constant(z.astype(np.float32))).numpy().astype(z.dtype)

    def of_units(self, units: np.ndarray) -> Curve:
        return self

    def image(self, lower: np.ndarray, upper: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        ends = intervals.Ends(*(tf.constant(end.astype(np.float32)) for end in (lower, upper)))
        box = intervals.image_of(self.operation, ends)
        least, most = box.lower.numpy().astype(lower.dtype), box.upper.numpy().astype(lower.dtype)
        is_exact = isinstance(self.operation, ops.Relu) and not self.operation.negative_slope
        error = rounding.gamma(0) * most if is_exact else self._error(lower, upper)
        return least - error, most + error

    def bends(self, lower: np.ndarray, upper: np.ndarray) -> np.ndarray:
        inside = [(lower < kink) & (kink < upper) for kink in self.kinks]
        return np.any([*inside, self._bulge(lower, upper, 1) > rounding.FUNCTION_ERROR], axis=0)

    def cut(self, lower: np.ndarray, upper: np.ndarray) -> np.ndarray:
        points = (lower.clip(-_REACH, _REACH) + upper.clip(-_REACH, _REACH)) / 2
        points = np.where((lower < points) & (points < upper), points, (lower + upper) / 2)
        for kink in reversed(self.kinks):
            points = np.where((lower < kink) & (kink < upper), kink, points)
        return points

    def lines(self, lower: np.ndarray, upper: np.ndarray) -> Lines:
        """Of a flat line, the chord's slope and the slope at the middle, whichever is closest there."""
        first, last = (np.clip(end.clip(-_REACH, _REACH), lower, upper) for end in (lower, upper))
        grid = np.linspace(first, last, _SEGMENTS + 1, dtype=lower.dtype)
        points = np.stack([*grid, *(np.clip(kink, lower, upper) for kink in self.kinks), lower, upper])
        values = self(points)

        def slope(i: int, j: int) -> np.ndarray:
            return (values[j] - values[i]) / np.maximum(points[j] - points[i], 1e-4)

        slopes = np.stack(
            [np.zeros_like(lower), slope(-2, -1), slope(_SEGMENTS // 2 - 1, _SEGMENTS // 2 + 1)]
        )
        middle, error = (lower + upper) / 2, self._error(lower, upper) + self._bulge(lower, upper, _SEGMENTS)
        at_middle = values - slopes[:, None] * (points - middle)
        sides = []
        for sign in (-1, 1):
            heights = (sign * at_middle).max(axis=1)
            best = np.take_along_axis(slopes, heights.argmin(axis=0)[None], axis=0)[0]
            sides += [best, sign * (heights.min(axis=0) + error) - best * middle]
        return Lines(*sides, sides[0], sides[0])  # type: ignore[call-arg]

    def _bulge(self, lower: np.ndarray, upper: np.ndarray, segments: int) -> np.ndarray:
        """How far the function can lie from the straight lines between its samples."""
        width = (upper.clip(-_REACH, _REACH) - lower.clip(-_REACH, _REACH)) / segments
        in_tail = np.minimum(self.tail, self.curvature * (upper - lower) ** 2 / 8)
        return self.curvature * width**2 / 8 + in_tail * ((lower < -_REACH) | (upper > _REACH))

    def _error(self, lower: np.ndarray, upper: np.ndarray) -> np.ndarray:
        """For the model's evaluation and ours. A steep ELU is the only function that is far above 1 + |z|."""
        return rounding.FUNCTION_ERROR * max(self.curvature, 1) * (1 + np.maximum(-lower, upper))


Function = Kink | Curve


def function_of(operation: ops.Operation, shape: tuple[int, ...]) -> Function:
    """The function that an elementwise `operation` applies to values of `shape`."""
    match operation:
        case ops.PRelu(slope):
            return Kink(np.broadcast_to(slope, shape) if slope.shape.rank else np.asarray(slope))
        case ops.Relu(slope, None, 0):
            return Kink(np.asarray(slope, np.float32))
        case ops.Relu(_, top, threshold):
            # At a threshold the function jumps, between two neighbouring numbers of float32.
            start = np.float32(threshold)
            kinks = [start, *[np.nextafter(start, np.float32(np.inf))] * bool(threshold)]
            return Curve(operation, (*map(float, kinks), *([] if top is None else [float(top)])), 0.0, 0.0)
        case ops.Activation("elu", (alpha,)):
            at_zero, curvature, tail = _CURVES["elu"]
            return Curve(operation, at_zero, alpha * curvature, alpha * tail)
    assert isinstance(operation, ops.Activation | ops.SelfGated)
    return Curve(operation, *_CURVES[operation.name])
