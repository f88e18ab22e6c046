"""Treating uneven classes alike."""

from collections.abc import Sequence

import numpy as np


def class_means(values: np.ndarray, labels: np.ndarray) -> np.ndarray:
    """The mean of `values` for each label up to the largest; NaN for one that does not occur."""
    counts = np.bincount(labels)
    return np.bincount(labels, values) / np.where(counts, counts, np.nan)


def class_mean(values: np.ndarray, labels: np.ndarray) -> float:
    """The mean in which each class that occurs counts the same."""
    return float(np.nanmean(class_means(values, labels)))


def log_priors(class_counts: Sequence[float]) -> np.ndarray:
    """The logarithm of each class's size over the mean size. A class with no images counts as average."""
    counts = np.asarray(class_counts, np.float64)
    if counts.ndim != 1 or not (counts >= 0).all() or not counts.any():
        raise ValueError(f"`class_counts` must give each class's number of images, but is {class_counts!r}.")
    return np.log(np.where(counts, counts / counts[counts > 0].mean(), 1)).astype(np.float32)
