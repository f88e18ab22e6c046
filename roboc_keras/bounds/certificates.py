"""Certificates: bounds that hold for the model as float32 arithmetic really computes it."""

from functools import cache, partial

import keras
import numpy as np
import tensorflow as tf

from roboc_keras import forward
from roboc_keras.adapters import adapted
from roboc_keras.adapters.keras_models import fitted
from roboc_keras.balls import Ball
from roboc_keras.bounds import rounding
from roboc_keras.bounds.coverage import bounded_steps, obstacle
from roboc_keras.bounds.intervals import Ends
from roboc_keras.bounds.margins import margins_over, split
from roboc_keras.forward.agreement import generated_images
from roboc_keras.forward.batches import allowing_empty_batch
from roboc_keras.forward.precision import products_are_exact
from roboc_keras.network import Step
from roboc_keras.per_example import in_range


@tf.autograph.experimental.do_not_convert
def certified(
    classifier: keras.Model, images: tf.Tensor, labels: tf.Tensor, epsilon: float | tf.Tensor
) -> tf.Tensor:
    """Whether every image in [0, 1] within Linf distance `epsilon` provably gets the label: `(batch,)`.

    For use inside a graph. `epsilon` is a scalar or `(batch,)`. An image outside [0, 1], a label that is
    no class, or a negative or NaN `epsilon` gives False. So does a machine that runs the graph in less than
    true float32. Raises ValueError if there is an `obstacle`.
    """
    images = tf.cast(images, tf.float32)
    classifier = fitted(classifier, tuple(images.shape[1:]))
    steps = bounded_steps(classifier)
    images = tf.ensure_shape(images, [None, *classifier.inputs[0].shape[1:]])
    # While a graph is traced, its images are not yet there to check on.
    real = tf.executing_eagerly() and len(images)
    _require_agreement(classifier, images if real else generated_images(tuple(images.shape[1:])))
    epsilon = tf.broadcast_to(tf.cast(epsilon, tf.float32), tf.shape(images)[:1])
    with forward.true_float32():
        proved = allowing_empty_batch(partial(_certified, steps), images, tf.cast(labels, tf.int64), epsilon)
        return proved & products_are_exact(tf.cast(tf.reduce_any(proved), tf.float32))


@forward.true_float32()
def certify(
    classifier: keras.Model,
    images: np.ndarray,
    labels: np.ndarray,
    ball: Ball,
    *,
    epsilons: np.ndarray | None = None,
    batch_size: int | None = None,
) -> np.ndarray:
    """Whether each example is provably classified correctly throughout `ball`: `(examples,)` bool.

    This uses intervals alone, so an L2 or L1 ball is certified through the Linf ball of the same ε, which
    contains it. `epsilons` gives each example its own ε in place of the ball's. By default the batch is as
    large as `forward.batch_size` allows. Raises ValueError if there is an `obstacle`.
    """
    if batch_size is not None and batch_size < 1:
        raise ValueError(f"`batch_size` must be at least 1, not {batch_size}.")
    classifier, images, labels = adapted(classifier, images, labels)
    radii = np.full(len(images), ball.epsilon) if epsilons is None else np.asarray(epsilons, np.float64)
    if radii.shape != labels.shape or not (np.isfinite(radii) & (radii >= 0)).all():
        raise ValueError(f"`epsilons` must be {len(labels)} finite numbers, 0 or more: one for each example.")
    steps = provable_steps(classifier, images)
    batch_size = batch_size or forward.batch_size(classifier, images.shape[1:])
    proved = np.zeros(len(images), bool)
    for start in range(0, len(images), batch_size):
        # A lone image is far slower than a pair, so it goes twice.
        batch = np.arange(start, min(start + batch_size, len(images)))
        batch = np.resize(batch, max(len(batch), min(batch_size, 2)))
        proved[batch] = _certified(steps, tf.constant(images[batch], tf.float32), labels[batch], radii[batch])
    return proved


@forward.true_float32()
def provable_steps(classifier: keras.Model, images: np.ndarray) -> list[Step]:
    """The steps to the logits. Raises ValueError unless they are what this process computes for `images`."""
    steps = bounded_steps(classifier)
    _require_agreement(classifier, images)
    if not _process_is_exact():
        raise ValueError(
            "This process multiplies in less than float32, so nothing can be proved. Unset the variable that "
            "asks for that, such as ONEDNN_DEFAULT_FPMATH_MODE or TF_SET_ONEDNN_FPMATH_MODE."
        )
    return steps


@cache
def _process_is_exact() -> bool:
    """What lowers the precision within `true_float32` is settled when the process starts."""
    return bool(products_are_exact())


def _require_agreement(classifier: keras.Model, images: np.ndarray | tf.Tensor) -> None:
    if not forward.agrees(classifier, images, folded=False):
        raise ValueError(obstacle(classifier))


def _certified(
    steps: list[Step], images: tf.Tensor, labels: tf.Tensor, epsilon: float | tf.Tensor
) -> tf.Tensor:
    epsilon = tf.cast(epsilon, tf.float32)
    valid = in_range(images) & (epsilon >= 0)
    epsilon = tf.reshape(epsilon, [-1] + [1] * (images.shape.rank - 1))
    reach = rounding.reach(epsilon)
    body, tail = split(steps)
    features, trusted = rounding.enclosure(
        body, Ends(tf.maximum(images - reach, 0), tf.minimum(images + reach, 1))
    )

    classes = steps[-1].shape[-1] if steps else images.shape[-1]
    given = tf.cast(labels, tf.int64)
    labels = tf.clip_by_value(given, 0, classes - 1)
    margins = margins_over(features, tail, labels) + rounding.margin_error(features, tail, labels)
    beaten = (margins < -rounding.LEAST_MARGIN) | tf.one_hot(labels, classes, True, False)
    return tf.reduce_all(beaten, axis=1) & trusted & valid & (labels == given)
