"""Evidence from the training images on whether shifts and mirroring leave their classes alone."""

import numpy as np
import tensorflow as tf

from roboc_keras.training.augmentation import ShiftAndFlip
from roboc_keras.training.balance import class_mean

_SIDE = 32
_FILTERS = 48
_SIGNIFICANT = 4.0
"""In standard deviations, which leaves room for a test in each of a thousand classes."""
_TELLS_APART = 0.7
_TOLERATED_LOSS = 0.1


def safe_moves(wanted: ShiftAndFlip, images: np.ndarray, labels: np.ndarray) -> ShiftAndFlip:
    """As much of `wanted` as these `images`, floats `(N, height, width, channels)`, show to be harmless."""
    padding = wanted.padding
    # The second term is twice the largest standard error of an accuracy.
    enough = _neighbour_accuracy(images, labels, 0) - _TOLERATED_LOSS - 1 / np.sqrt(len(images))
    while padding and _neighbour_accuracy(images, labels, padding) < enough:
        padding //= 2
    return ShiftAndFlip(padding, wanted.flip and not _has_handedness(_small(images), labels))


def _neighbour_accuracy(images: np.ndarray, labels: np.ndarray, padding: int) -> float:
    """The mean over classes of how often a shifted image lies nearest to another image of its class."""
    moved = ShiftAndFlip(padding, flip=False)(tf.constant(images), tf.constant([0, 0]))
    queries, others = (tf.reshape(_small(each), [len(images), -1]) for each in (moved, images))
    distances = tf.reduce_sum(others**2, axis=1) - 2 * tf.matmul(queries, others, transpose_b=True)
    distances = tf.linalg.set_diag(distances, tf.fill([len(images)], np.float32(np.inf)))
    return class_mean(labels[distances.numpy().argmin(axis=1)] == labels, labels)


def _has_handedness(images: tf.Tensor, labels: np.ndarray) -> bool:
    """Whether the other images of its class tell an image from its mirror image, as with digits or arrows.

    Each image gives the difference between its features and its mirror image's. If a class is as likely to
    face either way, the signs of these differences are coin tosses. If not, they point the same way.
    """
    differences = (_features(images) - _features(images[:, :, ::-1])).astype(np.float64)
    differences /= np.sqrt(np.mean(differences**2, axis=0)) + 1e-6
    # Whitening gives a faint but steady cue, such as a small arrow on a busy ground, its due weight.
    covariance = differences.T @ differences / len(differences) + 0.3 * np.eye(differences.shape[1])
    agreement = differences @ np.linalg.solve(covariance, differences.T) * (labels[:, None] == labels)
    np.fill_diagonal(agreement, 0)
    votes, variances = agreement.sum(axis=1), 2 * (agreement**2).sum(axis=1)
    # All classes together too, since each may have too few images to show it alone.
    groups = [votes != 0, *(labels == label for label in np.unique(labels))]
    return any(
        votes[group].sum() > _SIGNIFICANT * np.sqrt(variances[group].sum())
        and np.mean(votes[group] > 0) > _TELLS_APART
        for group in groups
    )


def _features(images: tf.Tensor) -> np.ndarray:
    """A coarse picture, for where things are, and pooled random filters, for shapes wherever they are."""
    grey = tf.reduce_mean(images, axis=3, keepdims=True)
    filters = np.random.RandomState(0).randn(5, 5, 1, _FILTERS).astype(np.float32)
    filters -= filters.mean(axis=(0, 1))
    parts = [tf.reshape(tf.nn.avg_pool2d(images, 4, 4, "VALID"), [len(images), -1])]
    for scale in (1, 2):
        responses = tf.nn.conv2d(tf.nn.avg_pool2d(grey, scale, scale, "VALID"), filters, 1, "VALID")
        parts += [tf.reduce_mean(tf.nn.relu(responses) ** 3, axis=[1, 2]) ** (1 / 3)]
        parts += [tf.reduce_max(responses, axis=[1, 2])]
    return tf.concat(parts, axis=1).numpy()


def _small(images: tf.Tensor) -> tf.Tensor:
    return tf.image.resize(images, (_SIDE, _SIDE), method="area")
