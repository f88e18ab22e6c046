"""Which images a run trains on, in which order, and which it holds out."""

import math

import numpy as np
import tensorflow as tf

from roboc_keras.data import Dataset, Split
from roboc_keras.data.sampling import even_sample, rank_in_class
from roboc_keras.files import digest
from roboc_keras.training.batches import indexed_batches

MOST_VALIDATION_IMAGES = 2000
FEWEST_IMAGES = 20
_MOST_VALUES_IN_MEMORY = 2**28


class TrainingSet:
    """The training images of `dataset`, less a validation split, and at most `examples` of them.

    Both are drawn at random, because files are often sorted by class, but with a fixed seed, so that runs
    can be compared. With `by_class`, every class has its share of both. A validation split that comes with
    the data is used in place of a held-out one.
    """

    def __init__(self, dataset: Dataset, examples: int | None, by_class: bool = True):
        assert dataset.train is not None
        self._source = dataset.train.images
        self.largest_sample = max(_MOST_VALUES_IN_MEMORY // math.prod(dataset.image_shape), 2)
        rows, most = _shuffled(dataset.train), MOST_VALIDATION_IMAGES
        if by_class:
            if len(rows) < FEWEST_IMAGES:
                raise ValueError(
                    f"{dataset.name} has {len(rows)} training images, too few to train on and validate. "
                    f"It needs at least {FEWEST_IMAGES}, and 200 for a useful model."
                )
            most = min(most, max(self.largest_sample, 100))
        if dataset.validation is not None:
            held_out = _shuffled(dataset.validation)
            kept = even_sample(dataset.validation.labels[held_out], most) if by_class else slice(most)
            self.validation = _rows_of(dataset.validation, held_out[kept])
        else:
            count = max(min(most, max((examples or len(rows)) // 10, 100), len(rows) // 10), 1)
            held = _held_out(dataset.train.labels[rows], count) if by_class else np.arange(count)
            self.validation, rows = _rows_of(dataset.train, rows[held]), np.delete(rows, held)
        if by_class and examples:
            rows = rows[np.argsort(_place_in_class(dataset.train.labels[rows]), kind="stable")]
        self._rows = np.sort(rows[:examples])
        self.labels = dataset.train.labels[self._rows]
        self.class_counts = np.bincount(self.labels, minlength=dataset.classes)
        self.shape = (len(self._rows), *dataset.image_shape)
        if np.count_nonzero(self.class_counts) < 2:
            raise ValueError(
                f"Training needs images of two classes or more, but {dataset.name} leaves it fewer."
            )

    def __len__(self) -> int:
        return len(self._rows)

    def __getitem__(self, indices: np.ndarray) -> np.ndarray:
        return self._source[self._rows[indices]]

    def sample(self, count: int, most_classes: int | None = None) -> Split:
        """Up to `count` images, and at most `largest_sample`, in classes as even as can be."""
        rows = np.random.RandomState(0).permutation(len(self))
        rows = rows[np.isin(self.labels[rows], np.argsort(-self.class_counts, kind="stable")[:most_classes])]
        rows = np.sort(rows[even_sample(self.labels[rows], min(count, self.largest_sample))])
        return Split(np.asarray(self[rows]), self.labels[rows])

    def batches(
        self, batch_size: int, seed: int, epoch: int, first: int = 0, stop: int | None = None
    ) -> tf.data.Dataset:
        """The batches of one epoch from number `first`, up to number `stop`."""
        order = np.random.RandomState([seed, epoch]).permutation(len(self))
        order = order[first * batch_size : stop and stop * batch_size]
        return indexed_batches(self, self.labels, tf.data.Dataset.from_tensor_slices(order), batch_size)

    def fingerprint(self) -> str:
        """A digest of every label and of about a thousand images."""
        rows = self._rows[:: max(len(self) // 1000, 1)]
        return digest(self.labels.tobytes(), (self._source[row].tobytes() for row in rows))[:16]


def _shuffled(split: Split) -> np.ndarray:
    # RandomState, because NumPy promises that its stream never changes.
    return np.random.RandomState(0).permutation(len(split))


def _held_out(labels: np.ndarray, count: int) -> np.ndarray:
    """About `count` indices, from the classes in turn: up to a tenth of each, but never its only image."""
    sizes = np.bincount(labels)[labels]
    candidates = np.flatnonzero((rank_in_class(labels) < np.ceil(sizes / 10)) & (sizes > 1))
    if not len(candidates):
        raise ValueError("No class has a second image to validate on. Give each class ten images or more.")
    return candidates[even_sample(labels[candidates], max(count, len(np.unique(labels))))]


def _place_in_class(labels: np.ndarray) -> np.ndarray:
    """From 0 to 1. In this order, any first part has every class, at its share of the whole."""
    return rank_in_class(labels) / np.bincount(labels)[labels]


def _rows_of(split: Split, rows: np.ndarray) -> Split:
    return Split(np.asarray(split.images[rows]), split.labels[rows])
