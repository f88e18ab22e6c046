"""Centres for a handful of features, where sign patterns are too few: points that push each other apart."""

import numpy as np

MAX_CLASSES = 1024


def repelled(width: int, classes: int) -> np.ndarray:
    """`(width, classes)` unit vectors, from gradient descent on a soft maximum of each one's cosines."""
    limit = MAX_CLASSES if width > 1 else 1
    if classes > limit:
        raise ValueError(
            f"{width} feature(s) hold at most {limit:,} class(es), not {classes:,}. "
            "Widen the layer before the head."
        )
    if width == 2:  # On a circle points cannot pass each other, and the answer is known.
        angles = 2 * np.pi * (np.arange(classes) + 1 / 8) / classes
        return np.stack([np.cos(angles), np.sin(angles)])
    points = _unit(np.random.default_rng(0).standard_normal((classes, width), np.float32))
    for step_size in np.geomspace(0.5, 0.01, 120, dtype=np.float32):
        squared = np.maximum(2 - 2 * points @ points.T, 1e-12)
        np.fill_diagonal(squared, np.inf)
        nearest = squared.min(axis=1, keepdims=True)
        weights = np.square(np.square(np.square(nearest / squared)))
        push = points - weights @ points / weights.sum(axis=1, keepdims=True)
        push -= points * np.sum(push * points, axis=1, keepdims=True)
        points = _unit(points + 2 * step_size * push)
    return _unit(points.astype(np.float64)).T


def _unit(rows: np.ndarray) -> np.ndarray:
    return rows / np.linalg.norm(rows, axis=1, keepdims=True)
