"""Interval bound propagation (Gowal et al., 2018): what each operation does to a box."""

from dataclasses import dataclass, replace
from functools import cached_property

import tensorflow as tf

from roboc_keras.forward.operations import Activation, Affine, Linear, MaxPool, Operation, PReLU, Routing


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

BOUNDED = Linear | Affine | Activation | PReLU | MaxPool | Routing


def image_of(operation: Operation, *boxes: Box) -> Box:
    """A box that holds `operation` of all points of `boxes`, in exact arithmetic."""
    box = boxes[0]
    match operation:
        case Linear(kernel=kernel):
            spread = replace(operation, kernel=tf.abs(kernel), bias=None)
            return Centered(operation(box.center), spread(box.radius))
        case Affine(scale=scale):
            return Centered(operation(box.center), box.radius * tf.cast(tf.abs(scale), box.radius.dtype))
        case Routing() if all(isinstance(each, Centered) for each in boxes):
            return Centered(operation(*(b.center for b in boxes)), operation(*(b.radius for b in boxes)))
        case Routing() | Activation() | MaxPool():
            return Ends(operation(*(b.lower for b in boxes)), operation(*(b.upper for b in boxes)))
        case PReLU():
            # With a negative slope, the least value is at the point nearest to zero.
            at_lower, at_upper = operation(box.lower), operation(box.upper)
            nearest = operation(tf.nn.relu(box.lower) - tf.nn.relu(-box.upper))
            return Ends(tf.minimum(at_lower, nearest), tf.maximum(at_lower, at_upper))
    raise TypeError(f"{type(operation).__name__} has no interval bound.")
