"""2-D max-pooling whose gradient stays fast inside a loop."""

import functools
from collections.abc import Callable
from dataclasses import dataclass

import tensorflow as tf

from roboc_keras.internals.tensorflow import never_inlined


@dataclass(frozen=True)
class Pooling:
    """Channels last.

    TensorFlow gives a pooling's gradient to oneDNN only if its graph pass has met the pooling first. Inside
    a loop that is luck, and the other kernel is twenty times slower. So the gradient pools again, in a
    function of its own.
    """

    size: tuple[int, int]
    strides: tuple[int, int]
    padding: str

    def __call__(self, x: tf.Tensor) -> tf.Tensor:
        if tf.executing_eagerly():
            return self.plain(x)

        @tf.custom_gradient
        def pool(x: tf.Tensor) -> tuple[tf.Tensor, Callable[[tf.Tensor], tf.Tensor]]:
            return self.plain(x), lambda upstream: tf.ensure_shape(
                _gradient(self, x.dtype)(x, upstream), x.shape
            )

        return pool(x)

    def plain(self, x: tf.Tensor) -> tf.Tensor:
        return tf.nn.max_pool2d(x, self.size, self.strides, self.padding.upper())


@functools.cache
def _gradient(pooling: Pooling, dtype: tf.DType) -> Callable[[tf.Tensor, tf.Tensor], tf.Tensor]:
    signature = [tf.TensorSpec([None] * 4, dtype)] * 2
    return never_inlined(lambda x, upstream: tf.gradients(pooling.plain(x), x, upstream)[0], signature)
