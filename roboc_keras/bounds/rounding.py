"""Boxes that stay sound under float32 rounding: the model's and our own.

A sum of n products, in any order, errs by at most γ = nu / (1 - nu) times the sum of their sizes, where
u = 2⁻²⁴. So it is enough to widen each input x by a multiple of |x|, which costs no further convolution.
The multiple is 2γ / (1 - γ): once for the model's sums, and once for our centre and radius together.
"""

import math
from dataclasses import replace
from typing import Any

import tensorflow as tf

from roboc_keras.bounds.intervals import Box, Centered, image_of
from roboc_keras.bounds.margins import Tail
from roboc_keras.forward.execution import apply
from roboc_keras.network import Rules, Step, interpret, rule_for
from roboc_keras.network import operations as ops

_UNIT = 2.0**-24
_SPARE_TERMS = 32
"""For the bias, a reciprocal square root, a folded scale, and changes between the two forms of a box."""
FUNCTION_ERROR = 2.0**-16
"""Allowed to library functions such as tanh, relative to 1 + |result|. They err by about 2⁻²¹."""
TINY = 1e-15
"""Covers the numbers that the processor flushes to zero."""
HUGE = 1e15
"""Below this radius nothing has overflowed."""
LEAST_MARGIN = 1e-5
"""Logits closer than this may come out of a softmax as a tie."""


def reach(epsilon: Any) -> Any:
    """A little more than `Ball.contains` allows for an attack's rounding."""
    return epsilon * (1 + 1.1e-5) + 1.5e-6


def gamma(terms: int) -> float:
    """The relative error of one sum of that many products."""
    error = _UNIT * (terms + _SPARE_TERMS)
    return error / (1 - error) if error < 1 else math.inf


def enclosure(steps: list[Step], images: Box) -> tuple[Box, tf.Tensor]:
    """A box for the last value, and for each example whether it can be trusted.

    Trust is tracked apart because a ReLU or a maximum may turn the NaN of an overflow into a number.
    """
    longest = max((terms_of(step.operation) for step in steps), default=0)
    trusted = tf.constant(True)

    def enclose(operation: ops.Operation, *boxes: Box) -> Box:
        nonlocal trusted
        box = rule_for(RULES, operation)(operation, *boxes, longest=longest)
        if isinstance(box, Centered):
            trusted &= tf.reduce_sum(box.radius, axis=range(1, box.radius.shape.rank)) < HUGE
        return box

    return interpret(steps, images, enclose), trusted


def margin_error(features: Box, tail: Tail, labels: tf.Tensor) -> tf.Tensor:
    """How far rounding in `tail`, and in folding it, can move each margin: `(batch, classes)`."""
    sizes = size(features) + TINY
    terms = sizes.shape[-1] + sum(terms_of(layer) + _SPARE_TERMS for layer in tail)
    for layer in tail:
        sizes = apply(absolute(layer), sizes) + TINY
    sizes = tf.where(sizes < HUGE, sizes, math.inf)
    return relative_error(terms) * (sizes + tf.gather(sizes, labels, batch_dims=1)[:, None])


def size(box: Box) -> tf.Tensor:
    return tf.abs(box.center) + box.radius


def absolute(layer: ops.Linear | ops.Affine) -> ops.Linear | ops.Affine:
    """`layer` with every term made positive: from the sizes of its inputs, it gives those of its sums."""
    if isinstance(layer, ops.Affine):
        return ops.Affine(tf.abs(layer.scale), tf.abs(layer.offset) + tf.abs(layer.mean * layer.scale))
    return replace(
        layer, kernel=tf.abs(layer.kernel), bias=None if layer.bias is None else tf.abs(layer.bias)
    )


def relative_error(terms: int | tf.Tensor) -> tf.Tensor:
    twice = 2 * _UNIT * (tf.cast(terms, tf.float32) + _SPARE_TERMS)
    return twice / tf.maximum(1 - twice, 0)


def terms_of(operation: ops.Operation) -> int:
    return math.prod(operation.kernel.shape[:-1]) if isinstance(operation, ops.Linear) else 0


def _exact(operation: ops.Operation, *boxes: Box, longest: int) -> Box:
    return image_of(operation, *boxes)


def _linear(linear: ops.Linear, box: Box, *, longest: int) -> Box:
    error = relative_error(terms_of(linear))
    image = image_of(linear, _loosened(box, error))
    return _widened(image, TINY if linear.bias is None else error * tf.abs(linear.bias) + TINY)


def _affine(affine: ops.Affine, box: Box, *, longest: int) -> Box:
    error = relative_error(longest)
    constants = tf.abs(affine.offset) + tf.abs(affine.mean * affine.scale)
    return _widened(image_of(affine, _loosened(box, error)), error * constants + TINY)


def _sum(operation: ops.Sum, *boxes: Box, longest: int) -> Box:
    terms: int | tf.Tensor = len(boxes)
    if isinstance(operation, ops.AveragePool):
        terms = math.prod(operation.size)
    elif isinstance(operation, ops.GlobalAveragePool):
        terms = tf.reduce_prod(tf.shape(boxes[0].center)[operation.axes[0] : operation.axes[-1] + 1])
    error = relative_error(terms + longest)
    return image_of(operation, *(_loosened(box, error) for box in boxes))


def _activation(activation: ops.Monotone, box: Box, *, longest: int) -> Box:
    image = image_of(activation, box)
    is_exact = isinstance(activation, ops.Relu) and activation.negative_slope == 0
    return image if is_exact else _widened(image, FUNCTION_ERROR * (1 + size(image)))


def _self_gated(gated: ops.SelfGated, box: Box, *, longest: int) -> Box:
    """The gate's error is multiplied by the input."""
    return _widened(image_of(gated, box), FUNCTION_ERROR * (1 + size(box)))


def _prelu(prelu: ops.PRelu, box: Box, *, longest: int) -> Box:
    return _widened(image_of(prelu, box), relative_error(0) * (1 + tf.abs(prelu.slope)) * size(box) + TINY)


RULES: Rules = {
    ops.Linear: _linear,
    ops.Affine: _affine,
    ops.Sum: _sum,
    ops.Monotone: _activation,
    ops.SelfGated: _self_gated,
    ops.PRelu: _prelu,
    ops.Maximum: _exact,
    ops.Rearrangement: _exact,
}
"""Each rule is given `longest`, the most terms in any product of the network. A scaling or a sum may be
fused into the product before it, so it counts as that long."""


def _loosened(box: Box, error: tf.Tensor) -> Centered:
    return _widened(box, error * size(box) + TINY)


def _widened(box: Box, amount: tf.Tensor | float) -> Centered:
    return Centered(box.center, box.radius + amount)
