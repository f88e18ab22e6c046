"""PReLU with a slope that is a tensor, which rules out TensorFlow's fused `leaky_relu`."""

from collections.abc import Callable

import tensorflow as tf

_BFLOAT16_ONE = 0x3F80


def prelu(x: tf.Tensor, slope: tf.Tensor) -> tf.Tensor:
    """`x` times one factor, so that the gradient is one pass over memory. `tf.where` is far slower."""
    if x.dtype == tf.bfloat16 and slope.shape.rank == 0 and (x.shape[-1] or 1) % 2 == 0:
        return _in_pairs(x, slope)
    return x * (tf.cast(x < 0, x.dtype) * tf.cast(slope - 1, x.dtype) + 1)


@tf.custom_gradient
def _in_pairs(x: tf.Tensor, slope: tf.Tensor) -> tuple[tf.Tensor, Callable[..., tuple[tf.Tensor, tf.Tensor]]]:
    """A processor emulates bfloat16 arithmetic, so this writes the factors' bits with integers, two at once.

    Each half of a word becomes `negative * (slope - one) + one`, which fits, so nothing carries over.
    """
    slope_bits = tf.cast(tf.bitcast(tf.cast(slope, tf.bfloat16), tf.uint16), tf.uint32)
    negative = tf.bitcast(tf.reshape(tf.cast(x < 0, tf.uint16), [-1, 2]), tf.uint32)
    bits = negative * (slope_bits - _BFLOAT16_ONE) + _BFLOAT16_ONE * 0x10001
    factor = tf.ensure_shape(tf.reshape(tf.bitcast(bits, tf.bfloat16), tf.shape(x)), x.shape)

    def gradients(upstream: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
        return upstream * factor, tf.reduce_sum(tf.cast(upstream * tf.minimum(x, 0), tf.float32))

    return x * factor, gradients
