"""The L2 attack of Carlini and Wagner (2017)."""

import dataclasses
from typing import Any, ClassVar, NamedTuple

import numpy as np
import tensorflow as tf

from roboc_keras.attacks import losses
from roboc_keras.attacks.base import Attack
from roboc_keras.attacks.compiled import CompiledClassifier, LogitsOf
from roboc_keras.attacks.examples import Examples, take
from roboc_keras.attacks.loop import run_steps, select
from roboc_keras.balls import Ball
from roboc_keras.per_example import finite, finite_gradient, flat, scaled, sum_each


@dataclasses.dataclass(frozen=True)
class CarliniWagner(Attack):
    """Adam on distance² + weight · (the true class's lead), with `rounds` of bisection on the weight.

    An example leaves once it is misclassified inside the ball. Otherwise its nearest misclassified point is
    forced into the ball, as the paper's tables score it. With none, they score a black image that is forced
    into the ball. That is returned if it is misclassified, and otherwise the clean image.
    A round that stalls ends for that example alone, so the result does not depend on the batch.
    """

    steps: int = 1000
    learning_rate: float = 0.01
    rounds: int = 9
    norms: ClassVar[tuple[str, ...]] = ("l2",)

    def __post_init__(self) -> None:
        super().__post_init__()
        self._require_counts("steps", "rounds")
        self._require_size("learning_rate")

    @property
    def name(self) -> str:
        return "carlini-wagner"

    @property
    def passes(self) -> int:
        return 2 * self.rounds * self.steps

    def perturb(
        self, classifier: CompiledClassifier, examples: Examples, random: np.random.Generator
    ) -> np.ndarray:
        images, labels = examples.images, examples.labels
        nearest = np.array(images)
        distance = np.where(losses.fooled(classifier.logits(images), labels), 0, np.inf)
        weight, low, high = (np.full(len(images), value) for value in (1e-3, 0.0, np.inf))
        for _ in range(self.rounds):
            index = np.flatnonzero(distance > self.ball.epsilon)
            if not len(index):
                break
            found = self._round(classifier, take(examples, index), np.minimum(weight[index], 1e10))
            length = self.ball.norm(found - images[index]).numpy()
            success = length > 0
            nearer = success & (length < distance[index])
            nearest[index[nearer]], distance[index[nearer]] = found[nearer], length[nearer]
            high[index[success]], low[index[~success]] = weight[index[success]], weight[index[~success]]
            weight = np.where(np.isinf(high), 10 * weight, (low + high) / 2)
        darkened = self.ball.shrink(images, np.zeros_like(images)).numpy()
        last_resort = np.isinf(distance) & losses.fooled(classifier.logits(darkened), labels).numpy()
        nearest[last_resort] = darkened[last_resort]
        return self.ball.shrink(images, nearest).numpy()

    def _round(self, classifier: CompiledClassifier, examples: Examples, weight: np.ndarray) -> np.ndarray:
        """The nearest misclassified point that these weights find, or else the clean image."""
        images = examples.images
        zeros, infinite = np.zeros_like(images), np.full(len(images), np.inf, np.float32)
        state = _State(
            unbounded=np.arctanh(0.999999 * (2 * images - 1)),
            weight=weight.astype(np.float32),
            mean=zeros,
            variance=zeros,
            lowest_loss=infinite,
            checkpoint_loss=infinite,
            best=images,
            best_distance=infinite,
        )
        settings = {"ball": self.ball, "rate": float(self.learning_rate), "period": -(-self.steps // 10)}
        return run_steps(classifier, _step, examples, state, self.steps, **settings)


class _State(NamedTuple):
    unbounded: Any
    """What Adam optimises. The image is (tanh(unbounded) + 1) / 2, so it stays in [0, 1]."""
    weight: Any
    mean: Any
    variance: Any
    """With `mean`, Adam's moments."""
    lowest_loss: Any
    checkpoint_loss: Any
    """`lowest_loss` at the last checkpoint."""
    best: Any
    best_distance: Any


def _step(
    logits_of: LogitsOf,
    examples: Examples,
    state: _State,
    index: tf.Tensor,
    ball: Ball,
    rate: tf.Tensor,
    period: tf.Tensor,
) -> tuple[_State, tf.Tensor]:
    squashed = tf.tanh(state.unbounded)
    here = (squashed + 1) / 2
    margin, uphill, fooled = losses.probe(logits_of, here, examples, "margin")
    perturbation = here - examples.images
    distance = ball.norm(perturbation)
    nearer = fooled & (distance < state.best_distance)

    weight = tf.where(margin <= 0, state.weight, 0.0)
    lowest_loss = tf.minimum(state.lowest_loss, sum_each(tf.square(perturbation)) - weight * margin)
    checkpoint = tf.equal(index % period, 0)

    gradient = (2 * perturbation - scaled(finite_gradient(uphill), weight)) * (1 - tf.square(squashed)) / 2
    mean = 0.9 * state.mean + 0.1 * gradient
    variance = 0.999 * state.variance + 0.001 * tf.square(gradient)
    count = tf.cast(index + 1, tf.float32)
    update = mean / (1 - 0.9**count) / (tf.sqrt(variance / (1 - 0.999**count)) + 1e-8)
    # Near black or white tanh is flat, so a pixel can travel at full speed long before the loss shows it.
    travelling = tf.reduce_max(tf.abs(flat(update)), axis=1) > 0.5
    stalled = checkpoint & (lowest_loss > 0.9999 * state.checkpoint_loss) & ~travelling
    state = state._replace(
        unbounded=state.unbounded - rate * finite(update),
        mean=mean,
        variance=variance,
        lowest_loss=lowest_loss,
        checkpoint_loss=tf.where(checkpoint, lowest_loss, state.checkpoint_loss),
        best=select(nearer, here, state.best),
        best_distance=tf.where(nearer, distance, state.best_distance),
    )
    return state, stalled | (fooled & (distance <= ball.epsilon))
