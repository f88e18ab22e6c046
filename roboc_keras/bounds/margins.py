"""Bounds of the margins z_k - z_y themselves, through the linear layers that end a classifier.

Bounding each logit alone would forget that all of them move with the same features.
"""

from collections.abc import Callable
from typing import Any

import tensorflow as tf

from roboc_keras.bounds.intervals import Box
from roboc_keras.forward.execution import apply
from roboc_keras.network import Step
from roboc_keras.network.operations import Affine, Dense

Tail = list[Dense | Affine]

_MOST_CLASSES_FOR_A_TABLE = 32


def split(steps: list[Step]) -> tuple[list[Step], Tail]:
    """The steps up to the features, and the dense layers and scalings that lead from there to the logits."""
    body = list(steps)
    tail: Tail = []
    while body and isinstance(last := body[-1].operation, Dense | Affine):
        tail.insert(0, last)
        body.pop()
    return body, tail


def margins_over(features: Box, tail: Tail, labels: tf.Tensor) -> tf.Tensor:
    """The greatest z_k - z_y over the box `features`, `(batch, classes)`, where z is what `tail` gives."""
    center, radius = tf.cast(features.center, tf.float32), tf.cast(features.radius, tf.float32)
    matrix, bias = folded(tail, center.shape[-1])
    chosen = tf.one_hot(labels, matrix.shape[1])
    logits = center @ matrix + bias
    return logits - tf.reduce_sum(logits * chosen, axis=1, keepdims=True) + _spread(radius, matrix, labels)


def folded(tail: Tail, width: int) -> tuple[tf.Tensor, tf.Tensor]:
    """`tail` as one `(width, classes)` matrix and a bias. Working from the end keeps the products narrow."""
    if tail and isinstance(last := tail[-1], Dense):
        tail = tail[:-1]
        matrix, bias = last.kernel, tf.zeros([1, 1]) if last.bias is None else last.bias
    else:
        widths = [width, *(layer.kernel.shape[1] for layer in tail if isinstance(layer, Dense))]
        matrix, bias = tf.eye(widths[-1]), tf.zeros([1, 1])
    for layer in reversed(tail):
        if isinstance(layer, Affine):
            bias += apply(layer, tf.zeros([1, matrix.shape[0]])) @ matrix
            matrix *= tf.reshape(layer.scale, [-1, 1])
        else:
            bias += 0.0 if layer.bias is None else layer.bias[None] @ matrix
            matrix = layer.kernel @ matrix
    return matrix, bias


def _spread(radius: tf.Tensor, matrix: tf.Tensor, labels: tf.Tensor) -> tf.Tensor:
    """Σ_p radius_p · |matrix_pk - matrix_py| for each example and class k."""
    width, classes = matrix.shape
    if classes > _MOST_CLASSES_FOR_A_TABLE:
        return _spread_one_by_one(radius, matrix, tf.gather(tf.transpose(matrix), labels))
    table = tf.reshape(tf.abs(matrix[:, None, :] - matrix[:, :, None]), [width, classes * classes])
    for_any_label = tf.reshape(radius @ table, [-1, classes, classes])
    return tf.reduce_sum(for_any_label * tf.one_hot(labels, classes)[:, :, None], axis=1)


@tf.custom_gradient
def _spread_one_by_one(
    radius: tf.Tensor, matrix: tf.Tensor, own: tf.Tensor
) -> tuple[tf.Tensor, Callable[..., Any]]:
    """`_spread` in the memory of a few matrices. `own` holds each example's column, `(batch, width)`."""

    def gaps(i: tf.Tensor) -> tf.Tensor:
        return matrix - own[i][:, None]

    def for_each_example(row: Callable[[tf.Tensor], tf.Tensor], length: int) -> tf.Tensor:
        spec = tf.TensorSpec([length])
        return tf.map_fn(row, tf.range(batch), parallel_iterations=1, fn_output_signature=spec)

    def gradients(upstream: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor, tf.Tensor]:
        def add_example(i: tf.Tensor, total: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
            return i + 1, total + tf.sign(gaps(i)) * (radius[i][:, None] @ upstream[i][None])

        to_radius = for_each_example(lambda i: tf.linalg.matvec(tf.abs(gaps(i)), upstream[i]), width)
        signs = for_each_example(lambda i: tf.linalg.matvec(tf.sign(gaps(i)), upstream[i]), width)
        start = (0, tf.zeros_like(matrix))
        _, to_matrix = tf.while_loop(lambda i, _: i < batch, add_example, start, parallel_iterations=1)
        return to_radius, to_matrix, -radius * signs

    batch, (width, classes) = tf.shape(radius)[0], matrix.shape
    return for_each_example(lambda i: (radius[i][None] @ tf.abs(gaps(i)))[0], classes), gradients
