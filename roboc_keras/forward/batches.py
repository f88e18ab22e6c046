"""Empty batches, which a replica gets at the end of an epoch."""

from collections.abc import Callable

import tensorflow as tf


def allowing_empty_batch(function: Callable[..., tf.Tensor], *batches: tf.Tensor) -> tf.Tensor:
    """`function(*batches)`, which sees one example of zeros in place of none.

    Given no examples, oneDNN's convolution returns a tensor in the shape of its input.
    """
    if batches[0].shape[0]:
        return function(*batches)
    count = tf.shape(batches[0])[0]

    def padded(x: tf.Tensor) -> tf.Tensor:
        zeros = tf.zeros(tf.concat([[tf.maximum(1 - count, 0)], tf.shape(x)[1:]], 0), x.dtype)
        return tf.ensure_shape(tf.concat([x, zeros], 0), [None, *x.shape[1:]])

    result = function(*map(padded, batches))
    return tf.ensure_shape(result[:count], [batches[0].shape[0], *result.shape[1:]])
