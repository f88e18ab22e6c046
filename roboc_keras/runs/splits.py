"""Which images a run trains on, in which order, and which it holds out."""

import hashlib

import numpy as np
import tensorflow as tf

from roboc_keras.data import Dataset, Split
from roboc_keras.training.batches import indexed_batches

MOST_VALIDATION_IMAGES = 2000


class TrainingSet:
    """The training images of `dataset`, less a validation split, and at most `examples` of them.

    Both are drawn at random, because files are often sorted by class, but with a fixed seed, so that runs
    can be compared. A validation split that comes with the data is used in place of a held-out one.
    """

    def __init__(self, dataset: Dataset, examples: int | None):
        assert dataset.train is not None
        self._source = dataset.train.images
        rows = _shuffled(dataset.train)
        wanted = min(MOST_VALIDATION_IMAGES, max((examples or len(rows)) // 10, 100))
        if dataset.validation is not None:
            self.validation = _rows_of(
                dataset.validation, _shuffled(dataset.validation)[:MOST_VALIDATION_IMAGES]
            )
        else:
            held_out, rows = np.split(rows, [max(min(wanted, len(rows) // 10), 1)])
            self.validation = _rows_of(dataset.train, held_out)
        self._rows = np.sort(rows[:examples])
        self.labels = dataset.train.labels[self._rows]
        self.shape = (len(self._rows), *dataset.image_shape)
        if len(np.unique(self.labels)) < 2:
            raise ValueError(
                f"Training needs images of two classes or more, but {dataset.name} leaves it fewer."
            )

    def __len__(self) -> int:
        return len(self._rows)

    def __getitem__(self, indices: np.ndarray) -> np.ndarray:
        return self._source[self._rows[indices]]

    def batches(self, batch_size: int, seed: int, epoch: int, skipped: int = 0) -> tf.data.Dataset:
        """The batches of one epoch, after the first `skipped`."""
        order = np.random.RandomState([seed, epoch]).permutation(len(self))[skipped * batch_size :]
        return indexed_batches(self, self.labels, tf.data.Dataset.from_tensor_slices(order), batch_size)

    def fingerprint(self) -> str:
        """A digest of every label and of about a thousand images."""
        sample = self[np.arange(0, len(self), max(len(self) // 1000, 1))]
        return hashlib.sha256(self.labels.tobytes() + sample.tobytes()).hexdigest()[:16]


def _shuffled(split: Split) -> np.ndarray:
    # RandomState, because NumPy promises that its stream never changes.
    return np.random.RandomState(0).permutation(len(split))


def _rows_of(split: Split, rows: np.ndarray) -> Split:
    return Split(np.asarray(split.images[rows]), split.labels[rows])
