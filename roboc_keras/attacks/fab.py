"""Targeted FAB, which walks along a decision boundary towards the clean image (Croce and Hein, 2020)."""

import dataclasses
from typing import Any, ClassVar, NamedTuple

import numpy as np
import tensorflow as tf

from roboc_keras.attacks import losses
from roboc_keras.attacks.base import Attack
from roboc_keras.attacks.compiled import CompiledClassifier, LogitsOf
from roboc_keras.attacks.examples import Examples
from roboc_keras.attacks.loop import run_steps, select
from roboc_keras.attacks.restarts import best_of_runs
from roboc_keras.balls import L1, L2, Ball
from roboc_keras.per_example import clip, finite, finite_gradient, flat, scaled, sum_each, water_fill


@dataclasses.dataclass(frozen=True)
class FAB(Attack):
    """One run of `steps` steps at each of the `targets` highest wrong classes after the first `skip_targets`.

    Returns the first misclassified point inside the ball, or else the clean image.
    """

    steps: int = 100
    targets: int = 9
    skip_targets: int = 0
    leaves_ball: ClassVar[bool] = True

    def __post_init__(self) -> None:
        super().__post_init__()
        self._require_counts("steps", "targets")
        self._require_counts("skip_targets", least=0)

    @property
    def name(self) -> str:
        return "fab-t"

    @property
    def passes(self) -> int:
        return 3 * self.targets * self.steps

    def perturb(
        self, classifier: CompiledClassifier, examples: Examples, random: np.random.Generator
    ) -> np.ndarray:
        def run(examples: Examples) -> np.ndarray:
            state = _State(candidate=examples.images, best=examples.images)
            return run_steps(classifier, _step, examples, state, self.steps, ball=self.ball)

        return best_of_runs(classifier, examples, run, targets=self.targets, skip_targets=self.skip_targets)


class _State(NamedTuple):
    candidate: Any
    """The present point, which may lie outside the ball."""
    best: Any
    """A misclassified point inside the ball, or else the clean image."""


def _step(
    logits_of: LogitsOf, examples: Examples, state: _State, index: tf.Tensor, ball: Ball
) -> tuple[_State, tf.Tensor]:
    images, here = examples.images, state.candidate
    margin, normal, _ = losses.probe(logits_of, here, examples, "margin")
    normal = finite_gradient(normal, here)
    # Project the present point and the clean image onto the linearised boundary, and mix the two results.
    from_here, from_clean = shortest_moves(
        ball, normal, [(here, margin), (images, margin + sum_each(normal * (images - here)))]
    )
    near, far = (tf.maximum(ball.norm(move), 1e-8) for move in (from_here, from_clean))
    bias = tf.minimum(near / (near + far), 0.1)
    moved = clip(scaled(here + 1.05 * from_here, 1 - bias) + scaled(images + 1.05 * from_clean, bias))

    fooled = losses.fooled(logits_of(moved), examples.labels)
    done = fooled & (ball.norm(moved - images) <= ball.epsilon)
    candidate = select(fooled, images + 0.9 * (moved - images), moved)
    return _State(candidate=candidate, best=select(done, moved, images)), done


def shortest_moves(
    ball: Ball, normal: tf.Tensor, starts: list[tuple[tf.Tensor, tf.Tensor]]
) -> list[tf.Tensor]:
    """For each (point, height), the shortest move in [0, 1] for which height + normal · move = 0.

    Where there is none, the move that comes closest.
    """
    largest = tf.maximum(tf.reduce_max(tf.abs(flat(normal)), axis=1), 1e-30)
    normal = scaled(flat(normal), 1 / largest)
    weight = tf.abs(normal)
    order = tf.argsort(weight, direction="DESCENDING") if isinstance(ball, L1) else None
    moves = []
    for point, height in starts:
        height = finite(height / largest)
        way = scaled(tf.sign(normal), -tf.sign(height))
        room = tf.nn.relu(way) - way * flat(point)
        if order is not None:
            size = _fill_in_order(weight, room, tf.abs(height), order)
        else:
            size = water_fill(tf.abs(height), weight if isinstance(ball, L2) else tf.abs(way), room, weight)
        moves.append(tf.reshape(way * size, tf.shape(point)))
    return moves


def _fill_in_order(weight: tf.Tensor, room: tf.Tensor, needed: tf.Tensor, order: tf.Tensor) -> tf.Tensor:
    """Use up the room of the heaviest pixels first, until the weighted sum is `needed`."""
    weight, room = (tf.gather(values, order, batch_dims=1) for values in (weight, room))
    missing = needed[:, None] - tf.cumsum(weight * room, axis=1, exclusive=True)
    size = tf.minimum(tf.math.divide_no_nan(tf.nn.relu(missing), weight), room)
    places = order + tf.range(0, tf.size(order), tf.shape(order)[1])[:, None]
    return tf.reshape(tf.math.unsorted_segment_sum(size, places, tf.size(order)), tf.shape(order))
