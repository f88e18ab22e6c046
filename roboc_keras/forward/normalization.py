"""Batch normalisation in training mode, as one fused kernel in place of Keras's dozen passes."""

import tensorflow as tf

from roboc_keras.network.operations import BatchNorm


def normalize_batch(norm: BatchNorm, x: tf.Tensor, *, update: tf.Tensor | bool = True) -> tf.Tensor:
    """Computes in the dtype of `x`. The moving statistics change only if `update`."""
    channels = x.shape[-1]
    flat = x if x.shape.rank == 4 else tf.reshape(x, [-1, 1, 1, channels])
    y, mean, variance = tf.raw_ops.FusedBatchNormV3(
        x=flat,
        scale=norm.scale,
        offset=norm.offset,
        mean=tf.zeros([0]),
        variance=tf.zeros([0]),
        epsilon=norm.epsilon,
        is_training=True,
    )[:3]
    count = tf.cast(tf.size(flat, tf.int64) // channels, tf.float32)
    # The kernel reports the unbiased variance, and Keras keeps the plain one.
    variance *= (count - 1) / count
    for moving, observed in [(norm.moving_mean, mean), (norm.moving_variance, variance)]:
        old = tf.convert_to_tensor(moving)
        moving.assign(tf.where(update, old * norm.momentum + observed * (1 - norm.momentum), old))
    return y if flat is x else tf.ensure_shape(tf.reshape(y, tf.shape(x)), x.shape)
