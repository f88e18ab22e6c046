"""DeepFool, which steps to the nearest linearised decision boundary (Moosavi-Dezfooli et al., 2016)."""

import dataclasses
from typing import Any, ClassVar, NamedTuple

import numpy as np
import tensorflow as tf

from roboc_keras.attacks import losses
from roboc_keras.attacks.base import Attack
from roboc_keras.attacks.compiled import CompiledClassifier, LogitsOf
from roboc_keras.attacks.examples import Examples
from roboc_keras.attacks.loop import run_steps, select
from roboc_keras.attacks.restarts import wrong_classes
from roboc_keras.balls import Ball
from roboc_keras.per_example import clip, finite, finite_gradient, scaled, sum_each


@dataclasses.dataclass(frozen=True)
class DeepFool(Attack):
    """Up to `steps` steps among the `targets` highest wrong classes.

    The search ignores ε; its result is then forced into the ball, as the paper's tables score it.
    """

    steps: int = 50
    overshoot: float = 0.02
    targets: int = 9
    norms: ClassVar[tuple[str, ...]] = ("linf", "l2")

    def __post_init__(self) -> None:
        super().__post_init__()
        self._require_counts("steps", "targets")
        self._require_size("overshoot")

    @property
    def name(self) -> str:
        return "deepfool"

    def perturb(
        self, classifier: CompiledClassifier, examples: Examples, random: np.random.Generator
    ) -> np.ndarray:
        images = examples.images
        rivals = wrong_classes(classifier.logits(images), examples.labels)[:, : self.targets]
        state = _State(best=images, travelled=np.zeros_like(images), rivals=rivals)
        settings = {"ball": self.ball, "overshoot": float(self.overshoot)}
        found = run_steps(classifier, _step, examples, state, self.steps, **settings)
        return self.ball.shrink(images, found).numpy()


class _State(NamedTuple):
    best: Any
    """The present point."""
    travelled: Any
    """The sum of the steps so far, without the overshoot."""
    rivals: Any
    """The wrong classes whose boundaries are considered."""


def _step(
    logits_of: LogitsOf, examples: Examples, state: _State, index: tf.Tensor, ball: Ball, overshoot: tf.Tensor
) -> tuple[_State, tf.Tensor]:
    here, labels = state.best, examples.labels
    with tf.GradientTape(persistent=True, watch_accessed_variables=False) as tape:
        tape.watch(here)
        logits = logits_of(here)
        margins = [losses.margin(logits, labels, rival) for rival in tf.unstack(state.rivals, axis=1)]

    nearest, move = tf.fill(tf.shape(labels), np.inf), tf.zeros_like(here)
    for margin in margins:
        normal = finite_gradient(losses.gradient(tape, margin, here), here)
        direction = ball.direction(normal)
        distance = tf.abs(margin) / sum_each(normal * direction)  # The divisor is the normal's dual norm.
        nearer = distance < nearest
        nearest = tf.where(nearer, distance, nearest)
        move = select(nearer, scaled(direction, distance + 1e-4), move)

    travelled = finite(state.travelled + move)
    fooled = losses.fooled(logits, labels)
    moved = clip(examples.images + (1 + overshoot) * travelled)
    return state._replace(best=select(fooled, here, moved), travelled=travelled), fooled
