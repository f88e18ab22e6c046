"""Max-pooling whose gradient stays fast inside a loop.

TensorFlow gives a pooling's gradient to oneDNN only if its graph pass has met the pooling first. Inside a
loop that is luck, and the other kernel is twenty times slower. So the gradient pools again, in a function of
its own.
"""

import functools
from collections.abc import Callable

import keras
import tensorflow as tf

from roboc_keras.internals.tensorflow import never_inlined
from roboc_keras.network.operations import MaxPool


def max_pool(pool: MaxPool, x: tf.Tensor) -> tf.Tensor:
    if tf.executing_eagerly() or not pools_images(pool):
        return plain(pool, x)

    @tf.custom_gradient
    def pooled(x: tf.Tensor) -> tuple[tf.Tensor, Callable[[tf.Tensor], tf.Tensor]]:
        return plain(pool, x), lambda upstream: tf.ensure_shape(
            _gradient(pool, x.dtype)(x, upstream), x.shape
        )

    return pooled(x)


def plain(pool: MaxPool, x: tf.Tensor) -> tf.Tensor:
    return keras.ops.max_pool(x, pool.size, pool.strides, pool.padding, pool.data_format)


def pools_images(pool: MaxPool) -> bool:
    """Whether its input is `(batch, height, width, channels)`."""
    return len(pool.size) == 2 and pool.data_format == "channels_last"


@functools.cache
def _gradient(pool: MaxPool, dtype: tf.DType) -> Callable[[tf.Tensor, tf.Tensor], tf.Tensor]:
    signature = [tf.TensorSpec([None] * 4, dtype)] * 2
    return never_inlined(lambda x, upstream: tf.gradients(plain(pool, x), x, upstream)[0], signature)
