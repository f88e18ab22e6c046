"""Interval bound propagation (Gowal et al., 2018): what each operation does to a box."""

from dataclasses import dataclass, replace
from functools import cached_property

import tensorflow as tf

from roboc_keras.forward.execution import apply
from roboc_keras.network import Rules, rule_for
from roboc_keras.network import operations as ops

_LEAST_AT = {"gelu": -0.7517915, "hard_silu": -1.5, "mish": -1.1924312, "silu": -1.2784645}


@dataclass(frozen=True)
class Ends:
    """A box by its ends, which suits monotone functions."""

    lower: tf.Tensor
    upper: tf.Tensor

    @cached_property
    def center(self) -> tf.Tensor:
        return (self.lower + self.upper) * 0.5

    @cached_property
    def radius(self) -> tf.Tensor:
        return self.upper - self.center


@dataclass(frozen=True)
class Centered:
    """A box by its centre and radius, which suits linear maps."""

    center: tf.Tensor
    radius: tf.Tensor

    @cached_property
    def lower(self) -> tf.Tensor:
        return self.center - self.radius

    @cached_property
    def upper(self) -> tf.Tensor:
        return self.center + self.radius


Box = Ends | Centered
"""Either form gives all four tensors. Changing form costs passes over memory, so it happens on demand."""


def image_of(operation: ops.Operation, *boxes: Box) -> Box:
    """A box that holds `operation` of all points of `boxes`, in exact arithmetic."""
    return rule_for(RULES, operation)(operation, *boxes)


def _linear(linear: ops.Linear, box: Box) -> Box:
    spread = replace(linear, kernel=tf.abs(linear.kernel), bias=None)
    return Centered(apply(linear, box.center), apply(spread, box.radius))


def _affine(affine: ops.Affine, box: Box) -> Box:
    return Centered(apply(affine, box.center), box.radius * tf.cast(tf.abs(affine.scale), box.radius.dtype))


def _non_decreasing(operation: ops.Operation, *boxes: Box) -> Box:
    return Ends(apply(operation, *(b.lower for b in boxes)), apply(operation, *(b.upper for b in boxes)))


def _non_negative_linear(operation: ops.Operation, *boxes: Box) -> Box:
    """A linear map without a constant or a negative coefficient suits either form of box."""
    if not all(isinstance(box, Centered) for box in boxes):
        return _non_decreasing(operation, *boxes)
    return Centered(
        apply(operation, *(b.center for b in boxes)), apply(operation, *(b.radius for b in boxes))
    )


def _prelu(prelu: ops.PRelu, box: Box) -> Box:
    """With a negative slope, the least value is at the point nearest to zero."""
    at_lower, at_upper = apply(prelu, box.lower), apply(prelu, box.upper)
    nearest = apply(prelu, tf.nn.relu(box.lower) - tf.nn.relu(-box.upper))
    return Ends(tf.minimum(at_lower, nearest), tf.maximum(at_lower, at_upper))


def _self_gated(gated: ops.SelfGated, box: Box) -> Box:
    """Each of them falls to one least value, and then rises."""
    nearest = tf.minimum(tf.maximum(box.lower, _LEAST_AT[gated.name]), box.upper)
    return Ends(apply(gated, nearest), tf.maximum(apply(gated, box.lower), apply(gated, box.upper)))


RULES: Rules = {
    ops.Linear: _linear,
    ops.Affine: _affine,
    ops.Monotone: _non_decreasing,
    ops.Maximum: _non_decreasing,
    ops.Sum: _non_negative_linear,
    ops.Rearrangement: _non_negative_linear,
    ops.SelfGated: _self_gated,
    ops.PRelu: _prelu,
}
