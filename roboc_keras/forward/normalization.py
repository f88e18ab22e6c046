"""Batch normalisation in training: one fused kernel, and one batch's statistics for several passes."""

from collections.abc import Callable
from typing import Any

import keras
import tensorflow as tf

from roboc_keras.network import graph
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
    mean, variance = _differentiable(flat, mean, variance * (count - 1) / count, count)
    for moving, observed in [(norm.moving_mean, mean), (norm.moving_variance, variance)]:
        old = tf.convert_to_tensor(moving)
        moving.assign(tf.where(update, old * norm.momentum + observed * (1 - norm.momentum), old))
    return y if flat is x else tf.ensure_shape(tf.reshape(y, tf.shape(x)), x.shape)


@tf.custom_gradient
def _differentiable(
    x: tf.Tensor, mean: tf.Tensor, variance: tf.Tensor, count: tf.Tensor
) -> tuple[tuple[tf.Tensor, tf.Tensor], Callable[..., Any]]:
    """The statistics of `x`, with the gradient that the fused kernel leaves out."""

    def gradients(to_mean: tf.Tensor, to_variance: tf.Tensor) -> tuple[tf.Tensor, None, None, None]:
        slope = 2 * to_variance / count
        offset = to_mean / count - slope * mean
        return x * tf.cast(slope, x.dtype) + tf.cast(offset, x.dtype), None, None, None

    return (tf.identity(mean), tf.identity(variance)), gradients


def adapting_layers(model: keras.Model) -> list[keras.layers.BatchNormalization]:
    """The BatchNorm layers of `model` whose statistics follow the batches of training."""
    found = {id(call.layer): call.layer for call in graph.calls(model)}.values()
    kind = keras.layers.BatchNormalization
    return [layer for layer in found if isinstance(layer, kind) and layer.trainable and layer.momentum < 1]


def with_batch_statistics(
    model: keras.Model, training_pass: Callable[[], tf.Tensor]
) -> tuple[tf.Tensor, keras.StatelessScope]:
    """The loss of `training_pass`, and a scope in which `model` infers with that pass's statistics.

    They are differentiable. They are worked out from how the pass changes the moving statistics, which also
    serves the layers that are left to Keras. The loss includes the layers' activity penalties.
    """
    with keras.StatelessScope(collect_losses=True) as recording:
        result = training_pass()
    statistics = []
    for layer in adapting_layers(model):
        for moving in (layer.moving_mean, layer.moving_variance):
            if (new := recording.get_current_value(moving)) is not None:
                observed = (new - layer.momentum * tf.convert_to_tensor(moving)) / (1 - layer.momentum)
                # Rounding can take a variance of zero below it.
                statistics.append((moving, observed if moving is layer.moving_mean else tf.nn.relu(observed)))
                moving.assign(new)
    return result + sum(recording.losses), keras.StatelessScope(statistics)
