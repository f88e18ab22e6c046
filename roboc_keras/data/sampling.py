"""Choosing examples so that every class is represented."""

import numpy as np

from roboc_keras.data.dataset import Dataset


def rank_in_class(labels: np.ndarray) -> np.ndarray:
    """For each example, how many of its class come before it."""
    order = np.argsort(labels, kind="stable")
    ranks = np.empty(len(labels), np.int64)
    ranks[order] = np.arange(len(labels)) - np.searchsorted(labels[order], labels[order])
    return ranks


def even_sample(labels: np.ndarray, count: int) -> np.ndarray:
    """The indices of `count` examples, taken from the classes in turn until each runs out."""
    return np.sort(np.argsort(rank_in_class(labels), kind="stable")[:count])


def subset(dataset: Dataset, count: int | None) -> np.ndarray:
    """The indices, in order, of `count` test images that stand for all of them.

    A named set gives its first images, as published figures do. Other data gives one image of each class and
    the rest in proportion, drawn with a fixed seed.
    """
    if dataset.test is None:
        raise ValueError(f"The test split of {dataset.name} was not loaded.")
    if count is not None and count < 1:
        raise ValueError(f"A subset needs at least one image, not {count}.")
    if dataset.named or count is None or count >= len(dataset.test):
        return np.arange(len(dataset.test))[:count]
    # RandomState, because NumPy promises that its stream never changes.
    shuffled = np.argsort(np.random.RandomState(0).permutation(len(dataset.test)))
    labels = dataset.test.labels[shuffled]
    ranks = rank_in_class(labels)
    # From 0 to 1 through each class, with its first image moved ahead of all others.
    place = (ranks + 0.5) / np.bincount(labels)[labels] - (ranks == 0)
    return np.sort(shuffled[np.argsort(place, kind="stable")[:count]])
