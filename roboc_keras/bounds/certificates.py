"""Certificates: bounds that hold for the model as float32 arithmetic really computes it."""

from functools import partial

import keras
import numpy as np
import tensorflow as tf

from roboc_keras import graph, inputs
from roboc_keras.balls import Ball
from roboc_keras.bounds import rounding
from roboc_keras.bounds.coverage import bounded_steps
from roboc_keras.bounds.intervals import Ends
from roboc_keras.bounds.margins import margins_over, split
from roboc_keras.forward.batches import never_empty
from roboc_keras.forward.operations import Step
from roboc_keras.per_example import in_range

_LEAST_MARGIN = 1e-5
"""Logits closer than this may come out of a softmax as a tie."""


@tf.autograph.experimental.do_not_convert
def certified(
    classifier: keras.Model, images: tf.Tensor, labels: tf.Tensor, epsilon: float | tf.Tensor
) -> tf.Tensor:
    """Whether every image in [0, 1] within Linf distance `epsilon` provably gets the label: `(batch,)`.

    For use inside a graph. `epsilon` is a scalar or `(batch,)`. An image outside [0, 1], a label that is
    no class, or a negative or NaN `epsilon` gives False. Raises ValueError if there is an `obstacle`.
    """
    images = graph.as_input(classifier, tf.cast(images, tf.float32))
    epsilon = tf.broadcast_to(tf.cast(epsilon, tf.float32), tf.shape(images)[:1])
    prove = partial(_certified, bounded_steps(classifier))
    return never_empty(prove, images, tf.cast(labels, tf.int64), epsilon)


def certify(
    classifier: keras.Model, images: np.ndarray, labels: np.ndarray, ball: Ball, *, batch_size: int = 128
) -> np.ndarray:
    """Whether each example is provably classified correctly throughout `ball`: `(examples,)` bool.

    An L2 or L1 ball is certified through the Linf ball of the same ε, which contains it.
    """
    if batch_size < 1:
        raise ValueError(f"`batch_size` must be at least 1, not {batch_size}.")
    steps = bounded_steps(classifier)
    images, labels = inputs.checked(images, labels, classifier)
    proved = np.zeros(len(images), bool)
    for start in range(0, len(images), batch_size):
        batch = slice(start, start + batch_size)
        pixels = graph.as_input(classifier, tf.constant(images[batch], tf.float32))
        proved[batch] = _certified(steps, pixels, labels[batch], ball.epsilon)
    return proved


def _certified(
    steps: list[Step], images: tf.Tensor, labels: tf.Tensor, epsilon: float | tf.Tensor
) -> tf.Tensor:
    epsilon = tf.cast(epsilon, tf.float32)
    valid = in_range(images) & (epsilon >= 0)
    epsilon = tf.reshape(epsilon, [-1] + [1] * (images.shape.rank - 1))
    # A little more than `Ball.contains` allows for an attack's rounding.
    reach = epsilon * (1 + 1.1e-5) + 1.5e-6
    body, tail = split(steps)
    boxes, trusted = rounding.enclosures(
        body, Ends(tf.maximum(images - reach, 0), tf.minimum(images + reach, 1))
    )

    classes = steps[-1].call.node.outputs[0].shape[-1] if steps else images.shape[-1]
    given = tf.cast(labels, tf.int64)
    labels = tf.clip_by_value(given, 0, classes - 1)
    margins = margins_over(boxes[-1], tail, labels) + rounding.margin_error(boxes[-1], tail, labels)
    beaten = (margins < -_LEAST_MARGIN) | tf.one_hot(labels, classes, True, False)
    return tf.reduce_all(beaten, axis=1) & trusted & valid & (labels == given)
