"""Batch normalisation in training mode, as one fused kernel in place of Keras's dozen passes."""

import keras
import tensorflow as tf


def normalize_batch(
    layer: keras.layers.BatchNormalization, x: tf.Tensor, *, update: tf.Tensor | bool
) -> tf.Tensor:
    """`layer(x, training=True)` for channels last, in the dtype of `x`. Statistics move if `update`."""
    channels = x.shape[-1]
    flat = x if x.shape.rank == 4 else tf.reshape(x, [-1, 1, 1, channels])
    y, mean, variance = tf.raw_ops.FusedBatchNormV3(
        x=flat,
        scale=tf.convert_to_tensor(layer.gamma) if layer.scale else tf.ones([channels]),
        offset=tf.convert_to_tensor(layer.beta) if layer.center else tf.zeros([channels]),
        mean=tf.zeros([0]),
        variance=tf.zeros([0]),
        epsilon=layer.epsilon,
        is_training=True,
    )[:3]
    count = tf.cast(tf.size(flat, tf.int64) // channels, tf.float32)
    # The kernel reports the unbiased variance, and Keras keeps the plain one.
    variance *= (count - 1) / count
    for moving, observed in [(layer.moving_mean, mean), (layer.moving_variance, variance)]:
        old = tf.convert_to_tensor(moving)
        moving.assign(tf.where(update, old * layer.momentum + observed * (1 - layer.momentum), old))
    return y if flat is x else tf.ensure_shape(tf.reshape(y, tf.shape(x)), x.shape)
