"""The last perturbation of every training image, from which its next attack carries on."""

import math

import tensorflow as tf

from roboc_keras.training import replicas

MAX_BYTES = 1 << 30
COLD_STEPS = 7
"""The steps of an attack that was meant to start warm and cannot."""
_LEVELS = 127.0


class PerturbationStore:
    """One byte a pixel, in units of ε so that entries stay valid while ε ramps up. Zero means unseen.

    Every replica holds a full copy, because shuffling sends an image to another replica each epoch.
    The bytes are packed into int64 words, because TensorFlow's collectives carry no int8.
    """

    def __init__(self, shape: tuple[int, ...]):
        self.shape = tuple(shape)
        self._pixels = math.prod(shape[1:])
        self._words = math.ceil(self._pixels / 8)
        self.variable = tf.Variable(
            lambda: tf.zeros((shape[0], self._words), tf.int64),
            trainable=False,
            synchronization=tf.VariableSynchronization.ON_READ,
            aggregation=tf.VariableAggregation.ONLY_FIRST_REPLICA,
            name="perturbations",
        )

    @staticmethod
    def fits(shape: tuple[int, ...]) -> bool:
        return math.prod(shape) <= MAX_BYTES

    def read(self, indices: tf.Tensor) -> tf.Tensor:
        """Float32 `(batch, height, width, channels)` in [−1, 1]."""
        words = tf.raw_ops.ResourceGather(resource=self.variable.handle, indices=indices, dtype=tf.int64)
        levels = tf.reshape(tf.bitcast(words, tf.int8), (-1, 8 * self._words))[:, : self._pixels]
        return tf.reshape(tf.cast(levels, tf.float32) / _LEVELS, (-1, *self.shape[1:]))

    def write(self, indices: tf.Tensor, perturbations: tf.Tensor) -> None:
        rows = tf.pad(tf.reshape(perturbations, (-1, self._pixels)), [[0, 0], [0, -self._pixels % 8]])
        levels = tf.cast(tf.round(_LEVELS * tf.clip_by_value(rows, -1.0, 1.0)), tf.int8)
        words = tf.bitcast(tf.reshape(levels, (-1, self._words, 8)), tf.int64)
        indices, words = replicas.joined([indices, words])
        tf.raw_ops.ResourceScatterUpdate(resource=self.variable.handle, indices=indices, updates=words)
