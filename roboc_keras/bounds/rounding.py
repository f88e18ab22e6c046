"""Boxes that stay sound under float32 rounding: the model's and our own.

A sum of n products, in any order, errs by at most γ = nu / (1 - nu) times the sum of their sizes, where
u = 2⁻²⁴. So it is enough to widen each input x by a multiple of |x|, which costs no further convolution.
The multiple is 2γ / (1 - γ): once for the model's sums, and once for our centre and radius together.
"""

import math
from dataclasses import replace

import tensorflow as tf

from roboc_keras.bounds.intervals import Box, Centered, image_of
from roboc_keras.bounds.margins import Tail
from roboc_keras.forward.operations import (
    Activation,
    Affine,
    Linear,
    Operation,
    PReLU,
    Routing,
    Step,
    finished_after,
)

_UNIT = 2.0**-24
_SPARE_TERMS = 32
"""For the bias, a reciprocal square root, a folded scale, and changes between the two forms of a box."""
_FUNCTION_ERROR = 2.0**-16
"""Allowed to library functions such as tanh, relative to 1 + |result|. They err by about 2⁻²¹."""
_TINY = 1e-15
"""Covers the numbers that the processor flushes to zero."""
_HUGE = 1e15
"""Below this radius nothing has overflowed."""


def enclosure(steps: list[Step], images: Box) -> tuple[Box, tf.Tensor]:
    """A box for the last value, and for each example whether it can be trusted.

    Trust is tracked apart because a ReLU or a maximum may turn the NaN of an overflow into a number.
    """
    longest = max((terms_of(step.operation) for step in steps), default=0)
    boxes, trusted = {0: images}, tf.constant(True)
    for result, (step, finished) in enumerate(zip(steps, finished_after(steps), strict=True), 1):
        box = _image_of(step.operation, [boxes[number] for number in step.inputs], longest)
        if isinstance(box, Centered):
            trusted &= tf.reduce_sum(box.radius, axis=range(1, box.radius.shape.rank)) < _HUGE
        boxes = {number: kept for number, kept in boxes.items() if number not in finished} | {result: box}
    return boxes[len(steps)], trusted


def margin_error(features: Box, tail: Tail, labels: tf.Tensor) -> tf.Tensor:
    """How far rounding in `tail`, and in folding it, can move each margin: `(batch, classes)`."""
    sizes = size(features) + _TINY
    terms = sizes.shape[-1] + sum(terms_of(layer) + _SPARE_TERMS for layer in tail)
    for layer in tail:
        sizes = absolute(layer)(sizes) + _TINY
    sizes = tf.where(sizes < _HUGE, sizes, math.inf)
    return relative_error(terms) * (sizes + tf.gather(sizes, labels, batch_dims=1)[:, None])


def size(box: Box) -> tf.Tensor:
    return tf.abs(box.center) + box.radius


def absolute(layer: Linear | Affine) -> Linear | Affine:
    """`layer` with every term made positive: from the sizes of its inputs, it gives those of its sums."""
    if isinstance(layer, Affine):
        return Affine(tf.abs(layer.scale), tf.abs(layer.offset) + tf.abs(layer.mean * layer.scale))
    return replace(
        layer, kernel=tf.abs(layer.kernel), bias=None if layer.bias is None else tf.abs(layer.bias)
    )


def relative_error(terms: int | tf.Tensor) -> tf.Tensor:
    twice = 2 * _UNIT * (tf.cast(terms, tf.float32) + _SPARE_TERMS)
    return twice / tf.maximum(1 - twice, 0)


def terms_of(operation: Operation) -> int:
    return math.prod(operation.kernel.shape[:-1]) if isinstance(operation, Linear) else 0


def _image_of(operation: Operation, boxes: list[Box], longest: int) -> Box:
    """Scalings and sums may be fused into the product before them, so they count as `longest` terms."""
    box = boxes[0]
    match operation:
        case Linear(bias=bias):
            error = relative_error(terms_of(operation))
            image = image_of(operation, _loosened(box, error))
            return _widened(image, _TINY if bias is None else error * tf.abs(bias) + _TINY)
        case Affine():
            error = relative_error(longest)
            constants = tf.abs(operation.offset) + tf.abs(operation.mean * operation.scale)
            return _widened(image_of(operation, _loosened(box, error)), error * constants + _TINY)
        case Routing(terms=terms) if terms:
            error = relative_error(terms(box.center) + longest)
            return image_of(operation, *(_loosened(each, error) for each in boxes))
        case Activation(exact=False):
            image = image_of(operation, box)
            return _widened(image, _FUNCTION_ERROR * (1 + size(image)))
        case PReLU(slope):
            return _widened(
                image_of(operation, box), relative_error(0) * (1 + tf.abs(slope)) * size(box) + _TINY
            )
    return image_of(operation, *boxes)


def _loosened(box: Box, error: tf.Tensor) -> Centered:
    return _widened(box, error * size(box) + _TINY)


def _widened(box: Box, amount: tf.Tensor | float) -> Centered:
    return Centered(box.center, box.radius + amount)
