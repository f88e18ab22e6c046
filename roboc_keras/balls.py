"""Threat models: how far an attacker may move an image, and the geometry of each norm.

Every method works per example on float32 `(batch, ...)` tensors, eagerly, in a graph or under XLA.
"""

import abc
import dataclasses
import math
import numbers
from typing import ClassVar

import tensorflow as tf

from roboc_keras.per_example import (
    bisect,
    broadcastable,
    clip,
    divided_by_largest,
    finite_gradient,
    flat,
    in_range,
    scaled,
    sum_each,
    water_fill,
)


@dataclasses.dataclass(frozen=True)
class Ball(abc.ABC):
    """The images in [0, 1] within `epsilon` of a clean one. `epsilon` may be a scalar tensor."""

    epsilon: float
    name: ClassVar[str]

    def __post_init__(self) -> None:
        if tf.is_tensor(self.epsilon):
            return
        if not isinstance(self.epsilon, numbers.Real) or not 0 <= self.epsilon < math.inf:
            raise ValueError(f"`epsilon` must be a finite number, 0 or more, but is {self.epsilon!r}.")
        object.__setattr__(self, "epsilon", float(self.epsilon))

    @abc.abstractmethod
    def norm(self, perturbation: tf.Tensor) -> tf.Tensor:
        """The length of each perturbation, `(batch,)`."""

    @abc.abstractmethod
    def direction(self, gradient: tf.Tensor, at: tf.Tensor | None = None) -> tf.Tensor:
        """An uphill step of length 1 from the point `at`, whatever the gradient's scale.

        Entries that are not finite count as `per_example.finite_gradient` says.
        """

    @abc.abstractmethod
    def project(self, images: tf.Tensor, candidate: tf.Tensor) -> tf.Tensor:
        """The point nearest to `candidate` that is both in the ball around `images` and in [0, 1]."""

    @abc.abstractmethod
    def _uniform(self, images: tf.Tensor, seed: tf.Tensor) -> tf.Tensor:
        """Perturbations drawn uniformly from the unit ball."""

    def random_start(self, images: tf.Tensor, seed: tf.Tensor) -> tf.Tensor:
        """A uniform point of each ball, clipped to [0, 1]. `seed` is an int32 `(2,)` stateless seed."""
        return clip(images + self.epsilon * self._uniform(images, seed))

    def shrink(self, images: tf.Tensor, candidate: tf.Tensor) -> tf.Tensor:
        """Scale down each perturbation that is too long, then clip to [0, 1], as other libraries do.

        Unlike `project`, this loses whatever the clipping takes off.
        """
        perturbation = candidate - images
        factor = tf.minimum(tf.math.divide_no_nan(self.epsilon, self.norm(perturbation)), 1.0)
        # Clipping last is safe: it only brings a pixel closer to its clean value.
        return clip(images + scaled(perturbation, factor))

    def contains(self, images: tf.Tensor, candidate: tf.Tensor) -> tf.Tensor:
        """Whether each candidate lies in its ball, to within float32 rounding, and in [0, 1]."""
        near = self.norm(candidate - images) <= self.epsilon * (1 + 1e-5) + 1e-6
        return near & in_range(candidate)

    def unit(self, perturbation: tf.Tensor) -> tf.Tensor:
        """Each perturbation scaled to length 1. Zero stays zero."""
        # Dividing by the largest entry first keeps squares from underflowing or overflowing.
        perturbation = divided_by_largest(perturbation)
        return scaled(perturbation, tf.math.reciprocal_no_nan(self.norm(perturbation)))


class Linf(Ball):
    """No pixel moves by more than `epsilon`."""

    name = "linf"

    def norm(self, perturbation: tf.Tensor) -> tf.Tensor:
        return tf.reduce_max(tf.abs(flat(perturbation)), axis=1)

    def direction(self, gradient: tf.Tensor, at: tf.Tensor | None = None) -> tf.Tensor:
        return tf.cast(gradient > 0, tf.float32) - tf.cast(gradient < 0, tf.float32)

    def project(self, images: tf.Tensor, candidate: tf.Tensor) -> tf.Tensor:
        return clip(tf.minimum(tf.maximum(candidate, images - self.epsilon), images + self.epsilon))

    shrink = project

    def _uniform(self, images: tf.Tensor, seed: tf.Tensor) -> tf.Tensor:
        return tf.random.stateless_uniform(tf.shape(images), seed, -1.0, 1.0)


class L2(Ball):
    """The Euclidean length of the perturbation is at most `epsilon`."""

    name = "l2"

    def norm(self, perturbation: tf.Tensor) -> tf.Tensor:
        return tf.sqrt(sum_each(tf.square(perturbation)))

    def direction(self, gradient: tf.Tensor, at: tf.Tensor | None = None) -> tf.Tensor:
        return self.unit(unblocked(finite_gradient(gradient, at), at))

    def project(self, images: tf.Tensor, candidate: tf.Tensor) -> tf.Tensor:
        perturbation = candidate - images
        squares = water_fill(self.epsilon**2, tf.square(perturbation), tf.square(clip(candidate) - images))
        return clip(images + tf.sign(perturbation) * tf.sqrt(squares))

    def _uniform(self, images: tf.Tensor, seed: tf.Tensor) -> tf.Tensor:
        # Dropping two coordinates of a uniform point of the sphere leaves a uniform point of the ball.
        normal = tf.random.stateless_normal(tf.shape(flat(images)) + tf.constant([0, 2]), seed)
        return tf.reshape(self.unit(normal)[:, 2:], tf.shape(images))


class L1(Ball):
    """The absolute changes of all pixels add up to at most `epsilon`."""

    name = "l1"

    def norm(self, perturbation: tf.Tensor) -> tf.Tensor:
        return sum_each(tf.abs(perturbation))

    def direction(self, gradient: tf.Tensor, at: tf.Tensor | None = None) -> tf.Tensor:
        """Move the steepest 1% of the pixels that are free to move (Tramèr and Boneh, 2019).

        The steepest step proper moves a single pixel, and would need thousands of steps.
        """
        gradient = unblocked(finite_gradient(gradient, at), at)
        pixels = tf.shape(flat(gradient))[1]
        return sparse_step(gradient, 1 + (pixels - 1) // 100)

    def project(self, images: tf.Tensor, candidate: tf.Tensor) -> tf.Tensor:
        """Lower all entries by one threshold (Croce and Hein, 2021)."""
        perturbation = candidate - images
        size, inside_box = tf.abs(perturbation), tf.abs(clip(candidate) - images)

        def lowered(by: tf.Tensor) -> tf.Tensor:
            return tf.minimum(tf.nn.relu(size - broadcastable(by, size)), inside_box)

        threshold = bisect(
            lambda by: sum_each(lowered(by)) <= self.epsilon, tf.reduce_max(flat(size), axis=1)
        )
        threshold = tf.where(sum_each(inside_box) <= self.epsilon, 0.0, threshold)
        return clip(images + tf.sign(perturbation) * lowered(threshold))

    def _uniform(self, images: tf.Tensor, seed: tf.Tensor) -> tf.Tensor:
        # Likewise with Laplace noise and one spare coordinate.
        draws = tf.random.stateless_uniform(tf.shape(flat(images)) + tf.constant([0, 1]), seed, -1.0, 1.0)
        laplace = tf.sign(draws) * tf.math.log(tf.maximum(tf.abs(draws), 1e-7))
        return tf.reshape(self.unit(laplace)[:, 1:], tf.shape(images))


def named(norm: str, epsilon: float) -> Ball:
    """The ball of the norm "linf", "l2" or "l1"."""
    for ball in (Linf, L2, L1):
        if ball.name == str(norm).lower():
            return ball(epsilon)
    raise ValueError(f"`norm` must be linf, l2 or l1, but is {norm!r}.")


def sparse_step(gradient: tf.Tensor, count: tf.Tensor) -> tf.Tensor:
    """Signs of the `count` largest entries (a scalar, or one count per example), at L1 length 1."""
    size = tf.abs(flat(gradient))
    largest = tf.math.top_k(size, tf.maximum(tf.reduce_max(count), 1)).values
    last = tf.broadcast_to(count - 1, tf.shape(size)[:1])
    kept = tf.abs(gradient) >= broadcastable(tf.gather(largest, last, batch_dims=1), gradient)
    signs = tf.sign(gradient) * tf.cast(kept, tf.float32)
    return scaled(signs, tf.math.reciprocal_no_nan(sum_each(tf.abs(signs))))


def unblocked(gradient: tf.Tensor, at: tf.Tensor | None) -> tf.Tensor:
    """Zero where a pixel is at an end of [0, 1] and pushed outwards, so that it takes no share of a step."""
    if at is None:
        return gradient
    return tf.where(((at <= 0) & (gradient < 0)) | ((at >= 1) & (gradient > 0)), 0.0, gradient)
