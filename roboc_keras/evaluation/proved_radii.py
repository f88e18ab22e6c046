"""The largest ε at which bounds prove each example, by bisection."""

from collections.abc import Callable

import numpy as np

from roboc_keras import bounds
from roboc_keras.balls import Ball
from roboc_keras.evaluation import stages
from roboc_keras.evaluation.model_under_test import ModelUnderTest

Holds = Callable[[np.ndarray, np.ndarray], np.ndarray]
"""Whether the examples of these rows are proved, each at its own radius."""
_INTERVAL_PRECISION = 1.01
_SMALLEST_SHARE = 2**-12
"""Intervals try no radius below this share of the ceiling."""
_LINEAR_PRECISION = 1 / 30
"""As a share of the ceiling. Each try of the linear bounds costs about as much as all of the attacks."""
_TRIED_FIRST = 8


def proved_radii(
    model: ModelUnderTest,
    images: np.ndarray,
    labels: np.ndarray,
    ball: Ball,
    known: np.ndarray,
    ceilings: np.ndarray,
) -> np.ndarray:
    """Radii in the norm of `ball`, from those that are `known` to be proved up to the `ceilings`."""

    def by_intervals(rows: np.ndarray, radii: np.ndarray) -> np.ndarray:
        examples = images[rows], labels[rows]
        return bounds.certify(model.classifier, *examples, ball, epsilons=radii, batch_size=model.batch_size)

    def by_linear_bounds(rows: np.ndarray, radii: np.ndarray) -> np.ndarray:
        balls = {row: type(ball)(radius) for row, radius in zip(rows.tolist(), radii, strict=True)}
        return verifier.proves_each(images, labels, balls)

    # What intervals prove spans orders of magnitude, so they bisect the logarithm.
    proved, high = np.array(known, float), np.array(ceilings, float)
    while True:
        low = np.maximum(proved, _SMALLEST_SHARE * ceilings)
        if not _narrow(by_intervals, proved, high, np.sqrt(low * high), high > _INTERVAL_PRECISION * low):
            break
    try:
        verifier = stages.verifier_of(model, images)
    except bounds.TooLarge:
        return proved
    high = np.array(ceilings, float)

    def unsettled() -> np.ndarray:
        return high - proved > _LINEAR_PRECISION * ceilings

    # Linear bounds go on only if, on most of a few examples, they close a quarter of the gap.
    before, first = proved.copy(), unsettled() & (np.cumsum(unsettled()) <= _TRIED_FIRST)
    _narrow(by_linear_bounds, proved, high, proved + (high - proved) / 4, first)
    if 2 * np.count_nonzero(proved > before) > first.sum():
        while _narrow(by_linear_bounds, proved, high, (proved + high) / 2, unsettled()):
            pass
    return proved


def _narrow(
    holds: Holds, proved: np.ndarray, high: np.ndarray, radii: np.ndarray, chosen: np.ndarray
) -> bool:
    """Try `radii` on the `chosen` examples, and move `proved` or `high` there. False if none is chosen."""
    rows = np.flatnonzero(chosen)
    if rows.size:
        held = holds(rows, radii[rows])
        proved[rows[held]], high[rows[~held]] = radii[rows[held]], radii[rows[~held]]
    return bool(rows.size)
