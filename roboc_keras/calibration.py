"""Temperature scaling (Guo et al., 2017): probabilities that say how often the classifier is right."""

import math
from typing import Any

import numpy as np
from scipy import special

_BINS = 15
_SEARCHED = 1e4
"""The temperature lies within this factor of the spread of the logits."""


def fit_temperature(logits: Any, labels: Any) -> float:
    """The `T` at which `softmax(logits / T)` is, on average, as confident as it is accurate.

    Give images that did not train the model. The accuracy is taken as (right + 1) / (images + 2), so a few
    images that are all right do not buy certainty, as they would in a fit by likelihood.
    """
    from scipy import optimize

    logits, right = _checked(logits, labels)
    accuracy = (right.sum() + 1) / (len(right) + 2)
    spread = float(np.ptp(logits, axis=1).mean())
    if not spread:
        return 1.0

    def overconfidence(log_temperature: float) -> float:
        return _confidence(logits, math.exp(log_temperature)).mean() - accuracy

    coldest, hottest = math.log(spread / _SEARCHED), math.log(spread * _SEARCHED)
    if overconfidence(hottest) >= 0:  # No better than chance.
        return math.exp(hottest)
    if overconfidence(coldest) <= 0:  # Ties hold the confidence down.
        return math.exp(coldest)
    return math.exp(optimize.brentq(overconfidence, coldest, hottest))


def calibration_error(logits: Any, labels: Any, temperature: float = 1.0) -> float:
    """The expected calibration error, a fraction: the mean gap of confidence and accuracy in 15 bins."""
    logits, right = _checked(logits, labels)
    confidence = _confidence(logits, temperature)
    bins = np.minimum((confidence * _BINS).astype(int), _BINS - 1)
    return float(np.abs(np.bincount(bins, confidence - right)).sum() / len(right))


def _confidence(logits: np.ndarray, temperature: float) -> np.ndarray:
    return special.softmax(logits / temperature, axis=1).max(axis=1)


def _checked(logits: Any, labels: Any) -> tuple[np.ndarray, np.ndarray]:
    """The logits in float64, and which of them give the label."""
    logits, labels = np.asarray(logits, np.float64), np.asarray(labels)
    if logits.ndim != 2 or logits.shape[1] < 2 or not len(logits) or labels.shape != logits.shape[:1]:
        raise ValueError(
            f"Calibration needs logits (N, classes) and labels (N,), not {logits.shape} and {labels.shape}."
        )
    if not np.isfinite(logits).all():
        raise ValueError("Calibration needs finite logits, but these hold NaN or infinite values.")
    return logits, logits.argmax(axis=1) == labels
