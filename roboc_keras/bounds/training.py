"""The quick, differentiable bound that training minimises."""

import keras
import tensorflow as tf

from roboc_keras.adapters.keras_models import fitted
from roboc_keras.bounds.coverage import bounded_steps
from roboc_keras.bounds.intervals import Box, Ends, image_of
from roboc_keras.bounds.margins import margins_over, split
from roboc_keras.forward.batches import allowing_empty_batch
from roboc_keras.forward.rewrites import in_dtype, shortened
from roboc_keras.network import interpret


@tf.autograph.experimental.do_not_convert
def margin_bounds(
    classifier: keras.Model, lower: tf.Tensor, upper: tf.Tensor, labels: tf.Tensor, *, dtype: str = "float32"
) -> tf.Tensor:
    """Upper bounds of z_k - z_y over all images between `lower` and `upper`: `(batch, classes)`, 0 at k = y.

    The logits z are those of inference mode. The bounds are differentiable, compute in `dtype` and ignore
    rounding: use `certified` for a proof. Raises ValueError if there is an `obstacle`.
    """
    lower, upper = (tf.cast(end, tf.float32) for end in (lower, upper))
    classifier = fitted(classifier, tuple(lower.shape[1:]))
    body, tail = split(shortened(bounded_steps(classifier)))

    def bound(lower: tf.Tensor, upper: tf.Tensor, labels: tf.Tensor) -> tf.Tensor:
        box: Box = Ends(lower, upper)
        return margins_over(interpret(in_dtype(body, dtype), box, image_of), tail, labels)

    return allowing_empty_batch(bound, lower, upper, tf.cast(labels, tf.int32))
