"""The last perturbation of every training image, from which its next attack carries on."""

import math

import tensorflow as tf

from roboc_keras.training import replicas

MAX_BYTES = 1 << 30
_LEVELS = 127.0


class PerturbationStore:
    """One byte a pixel, in units of ε so that entries stay valid while ε ramps up. Zero means unseen.

    Every replica holds a full copy, because shuffling sends an image to another replica each epoch.
    """

    def __init__(self, shape: tuple[int, ...]):
        self.variable = tf.Variable(
            lambda: tf.zeros(shape, tf.int8),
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
        stored = tf.raw_ops.ResourceGather(resource=self.variable.handle, indices=indices, dtype=tf.int8)
        return tf.cast(stored, tf.float32) / _LEVELS

    def write(self, indices: tf.Tensor, perturbations: tf.Tensor) -> None:
        indices, perturbations = replicas.joined([indices, perturbations])
        levels = tf.cast(tf.round(_LEVELS * tf.clip_by_value(perturbations, -1.0, 1.0)), tf.int8)
        tf.raw_ops.ResourceScatterUpdate(resource=self.variable.handle, indices=indices, updates=levels)
