"""The fastest way to run a Keras model inside a `tf.function`."""

from collections.abc import Callable

import keras
import tensorflow as tf


def forward(
    model: keras.Model, *, dtype: str = "float32", training: bool = False
) -> Callable[[tf.Tensor], tf.Tensor]:
    """`model` as a function from float32 to float32."""
    return lambda images: tf.cast(model(images, training=training), tf.float32)


def logits(
    model: keras.Model, *, dtype: str = "float32", training: bool = False
) -> Callable[[tf.Tensor], tf.Tensor]:
    """As `forward`, but beneath a final softmax."""

    def run(images: tf.Tensor) -> tf.Tensor:
        outputs = model(images, training=training)
        return tf.cast(getattr(outputs, "_keras_logits", outputs), tf.float32)

    return run
