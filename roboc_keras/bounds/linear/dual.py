"""Bounds on a reduced network, with optimised slopes and multipliers (Xu et al., 2021; Wang et al., 2021).

Any slopes and multipliers give a valid bound. So the search for good ones runs in float32 without care, and
only the bound of the best is computed again, in float64. No proof rests on convergence or on a tolerance.
"""

from dataclasses import dataclass, fields, replace
from typing import Any, NamedTuple, cast

import numpy as np

from roboc_keras.bounds.linear.budget import Budget
from roboc_keras.bounds.linear.functions import Lines
from roboc_keras.bounds.linear.reduced import Affine, Reduced

_SLOPE_RATE = 0.1
_MULTIPLIER_RATE = 0.08
"""Relative to the weight of the unit's result. Only units that were split get multipliers."""
_LAST_RATE = 0.15
"""The share of these rates that is left at the last step."""
_MOMENTUM, _SQUARE_MOMENTUM = 0.6, 0.95
_AVERAGING = 0.2


@dataclass(frozen=True)
class Cases:
    """Sets of images, each given by a range for the input of every unit. All arrays are `(cases, units)`.

    Attributes:
        slopes: Of the lower lines.
        multipliers: Of the constraint that the input is in its range: above 0 for its lower end.
        known: `(cases, 1)`. The last bound on the case, or on the case that it was split from.
    """

    lower: np.ndarray
    upper: np.ndarray
    slopes: np.ndarray
    multipliers: np.ndarray
    known: np.ndarray

    @classmethod
    def whole(cls, network: Reduced, count: int) -> Cases:
        """The whole region, `count` times."""
        lower, upper = network.lower[None], network.upper[None]
        lines = network.lines(lower, upper)
        first = cls(
            lower,
            upper,
            lines.flattest_slope if network.flat else lines.lower_slope,
            np.zeros_like(lower),
            np.full((1, 1), np.inf),
        )
        return first[np.zeros(count, int)]

    @classmethod
    def joined(cls, parts: list[Cases]) -> Cases:
        return cls(*(np.vstack([getattr(part, field.name) for part in parts]) for field in fields(cls)))

    def __len__(self) -> int:
        return len(self.lower)

    def __setitem__(self, rows: np.ndarray, other: Cases) -> None:
        for field in fields(self):
            getattr(self, field.name)[rows] = getattr(other, field.name)

    def __getitem__(self, kept: Any) -> Cases:
        return Cases(*(getattr(self, field.name)[kept] for field in fields(self)))


class Solution(NamedTuple):
    """For each case, the bound with its slopes and multipliers, and where the relaxed network attains it.

    Attributes:
        bounds: Those below the goal are proved. The others are estimates.
        weights: What the bound gains from the result of each unit.
        changes, inputs: The worst point and its units' inputs. Like `weights`, averaged over the steps.
        corner: The changes of the pixels at the last step.
    """

    bounds: np.ndarray
    cases: Cases
    weights: np.ndarray
    changes: np.ndarray
    inputs: np.ndarray
    corner: np.ndarray

    def update(self, rows: np.ndarray, other: Solution) -> None:
        """Overwrite these rows."""
        for own, new in zip(self, other, strict=True):
            cast(Any, own)[rows] = new

    def only(self, kept: Any) -> Solution:
        return Solution._make(field[kept] for field in self)


def optimise(
    network: Reduced, objective: Affine, cases: Cases, steps: int, goal: float, budget: Budget
) -> Solution:
    """Lower the upper bound of each row of `objective` in its case with Adam, until all are below `goal`."""
    relaxation = _Relaxation(network, objective, cases, np.float32)
    lines = relaxation.lines
    point = np.stack([cases.slopes.clip(lines.least_slope, lines.most_slope), cases.multipliers])
    best, best_point = np.full(len(cases), np.inf), point.copy()
    momentum, square, rates = np.zeros((3, *point.shape), np.float32)
    means: list[np.ndarray] = []
    for step in range(1, steps + 1):
        bounds, weights, corner = relaxation.backward(*point)
        better = bounds < best
        best[better], best_point[:, better] = bounds[better], point[:, better]
        inputs = relaxation.forward(point[0], weights, corner)
        means = means or [weights.copy(), corner.copy(), inputs.copy()]
        for mean, value in zip(means, (weights, corner, inputs), strict=True):
            mean += max(1 / step, _AVERAGING) * (value - mean)
        budget.spend(network.work[0] + len(cases) * network.work[1])
        if step == steps or (best < goal).all() or budget.spent or not weights.size:
            break
        if step == 1:
            sizes = abs(weights) + abs(point[1])
            is_split = (cases.lower > network.lower) | (cases.upper < network.upper)
            rates[0] = _SLOPE_RATE
            rates[1] = _MULTIPLIER_RATE * is_split * (sizes + sizes.mean(axis=1, keepdims=True))
        gradient = relaxation.gradient(point[1], weights, inputs)
        momentum += (1 - _MOMENTUM) * (gradient - momentum)
        square += (1 - _SQUARE_MOMENTUM) * (gradient * gradient - square)
        size = _LAST_RATE ** (step / steps) * (1 - _SQUARE_MOMENTUM**step) ** 0.5 / (1 - _MOMENTUM**step)
        moved = point - size * rates * momentum / np.sqrt(square + 1e-20)
        np.clip(moved[0], lines.least_slope, lines.most_slope, out=moved[0])
        moved[1] *= moved[1] * point[1] >= 0  # A multiplier stops at 0 before it takes the other end.
        point = moved
    cases = replace(cases, slopes=best_point[0], multipliers=best_point[1], known=best[:, None].copy())
    (hopeful,) = np.nonzero(best < goal)
    if len(hopeful):
        best[hopeful] = checked(network, objective.rows(hopeful), cases[hopeful])
    return Solution(best, cases, *means, corner)  # type: ignore[call-arg]


def checked(network: Reduced, objective: Affine, cases: Cases) -> np.ndarray:
    """The proved bounds. Rounding in float64 is far within the rows' errors, which allow for float32."""
    relaxation = _Relaxation(network, objective, cases, np.float64)
    slopes = cases.slopes.clip(relaxation.lines.least_slope, relaxation.lines.most_slope)
    bounds = relaxation.backward(slopes, cases.multipliers.astype(np.float64))[0]
    return np.where(np.isfinite(bounds), bounds, np.inf)


class _Relaxation:
    """The network with each activation replaced by its lines, in each case."""

    def __init__(self, network: Reduced, objective: Affine, cases: Cases, dtype: Any) -> None:
        self.network, self.objective, self.dtype = network, objective, dtype
        self.lower, self.upper = cases.lower.astype(dtype), cases.upper.astype(dtype)
        self.lines: Lines = network.lines(self.lower, self.upper)
        self.region = replace(
            network.region, down=network.region.down.astype(dtype), up=network.region.up.astype(dtype)
        )
        self.offsets, self.errors = (
            np.concatenate([[], *(getattr(layer.inputs, name) for layer in network.layers)]).astype(dtype)
            for name in ("offset", "error")
        )

    def backward(
        self, slopes: np.ndarray, multipliers: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """The bounds, the weights of the units' results in them, and the worst changes of the pixels."""
        lines, pixels = self.lines, self.network.pixels
        coefficients = self.objective.weights.astype(self.dtype)
        weights, on_inputs = coefficients[:, pixels:], multipliers.copy()
        for units, affine, _ in reversed(self.network.layers):
            rising = np.maximum(weights[:, units], 0)
            on_inputs[:, units] += (
                rising * lines.upper_slope[:, units] + (weights[:, units] - rising) * slopes[:, units]
            )
            coefficients[:, : pixels + units.start] += on_inputs[:, units] @ affine.weights
        bounds, corner = self.region.maximum(coefficients[:, :pixels])
        rising, from_below = np.maximum(weights, 0), np.maximum(multipliers, 0)
        bounds += np.vecdot(rising, lines.upper_offset) + np.vecdot(weights - rising, lines.lower_offset)
        bounds -= np.vecdot(from_below, self.lower) + np.vecdot(multipliers - from_below, self.upper)
        bounds += on_inputs @ self.offsets + abs(on_inputs) @ self.errors
        return bounds + self.objective.offset + self.objective.error, weights, corner

    def forward(self, slopes: np.ndarray, weights: np.ndarray, corner: np.ndarray) -> np.ndarray:
        """The units' inputs at `corner`, along the lines that `backward` took."""
        lines, rising = self.lines, weights > 0
        slopes = slopes + rising * (lines.upper_slope - slopes)
        offsets = lines.lower_offset + rising * (lines.upper_offset - lines.lower_offset)
        inputs = np.empty_like(slopes)
        variables = np.hstack([corner, inputs])
        results = variables[:, self.network.pixels :]
        for units, affine, _ in self.network.layers:
            inputs[:, units] = affine(variables)
            results[:, units] = slopes[:, units] * inputs[:, units] + offsets[:, units]
        return inputs

    def gradient(self, multipliers: np.ndarray, weights: np.ndarray, inputs: np.ndarray) -> np.ndarray:
        """Of the bounds, by the slopes and by the multipliers."""
        nearest = np.minimum(np.maximum(inputs, self.lower), self.upper)
        nearest += (multipliers > 0) * (self.lower - nearest) + (multipliers < 0) * (self.upper - nearest)
        return np.stack([np.minimum(weights, 0) * inputs, inputs - nearest])
