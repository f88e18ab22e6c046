"""The L2 attack of Carlini and Wagner (2017)."""

import dataclasses
from typing import ClassVar

import numpy as np
import tensorflow as tf

from roboc_keras.attacks import losses
from roboc_keras.attacks.base import Attack
from roboc_keras.attacks.compiled import CompiledClassifier, LogitsOf, Rows
from roboc_keras.attacks.search import search, select
from roboc_keras.balls import Ball
from roboc_keras.per_example import finite, followed, scaled, total


@dataclasses.dataclass(frozen=True)
class CarliniWagner(Attack):
    """Adam on distance² + weight · (the true class's lead), with `rounds` of bisection on the weight.

    An example leaves once it is misclassified inside the ball. Otherwise its nearest misclassified point is
    forced into the ball, as the paper's tables score it; with none, the clean image is returned.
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

    def _search(self, victim: CompiledClassifier, rows: Rows, random: np.random.Generator) -> np.ndarray:
        images, labels = rows["images"], rows["labels"]
        nearest = np.array(images)
        distance = np.where(losses.fooled(victim.logits(images), labels), 0, np.inf)
        weight, low, high = (np.full(len(images), value) for value in (1e-3, 0.0, np.inf))
        for _ in range(self.rounds):
            index = np.flatnonzero(distance > self.ball.epsilon)
            if not len(index):
                break
            found = self._round(victim, images[index], labels[index], np.minimum(weight[index], 1e10))
            length = self.ball.norm(found - images[index]).numpy()
            success = length > 0
            nearer = success & (length < distance[index])
            nearest[index[nearer]], distance[index[nearer]] = found[nearer], length[nearer]
            high[index[success]], low[index[~success]] = weight[index[success]], weight[index[~success]]
            weight = np.where(np.isinf(high), 10 * weight, (low + high) / 2)
        return self.ball.shrink(images, nearest).numpy()

    def _round(
        self, victim: CompiledClassifier, images: np.ndarray, labels: np.ndarray, weight: np.ndarray
    ) -> np.ndarray:
        """The nearest misclassified point that these weights find, or else the clean image."""
        rows = {"images": images, "labels": labels, "weight": weight.astype(np.float32), "best": images}
        rows["angle"] = np.arctanh(0.999999 * (2 * images - 1))
        rows |= dict.fromkeys(("mean", "variance"), np.zeros_like(images))
        rows |= dict.fromkeys(
            ("best_distance", "lowest", "checked"), np.full(len(images), np.inf, np.float32)
        )
        settings = {"ball": self.ball, "rate": float(self.learning_rate), "period": -(-self.steps // 10)}
        return search(victim, _step, rows, self.steps, **settings)


def _step(
    logits_of: LogitsOf, rows: Rows, index: tf.Tensor, ball: Ball, rate: tf.Tensor, period: tf.Tensor
) -> Rows:
    squashed = tf.tanh(rows["angle"])
    here = (squashed + 1) / 2
    margin, uphill, fooled = losses.probe(logits_of, here, rows, "margin")
    perturbation = here - rows["images"]
    distance = ball.norm(perturbation)
    nearer = fooled & (distance < rows["best_distance"])

    weight = tf.where(margin <= 0, rows["weight"], 0.0)
    lowest = tf.minimum(rows["lowest"], total(tf.square(perturbation)) - weight * margin)
    checkpoint = tf.equal(index % period, 0)
    stalled = checkpoint & (lowest > 0.9999 * rows["checked"])

    gradient = (2 * perturbation - scaled(followed(uphill), weight)) * (1 - tf.square(squashed)) / 2
    mean = 0.9 * rows["mean"] + 0.1 * gradient
    variance = 0.999 * rows["variance"] + 0.001 * tf.square(gradient)
    count = tf.cast(index + 1, tf.float32)
    update = mean / (1 - 0.9**count) / (tf.sqrt(variance / (1 - 0.999**count)) + 1e-8)
    return {
        "angle": rows["angle"] - rate * finite(update),
        "mean": mean,
        "variance": variance,
        "lowest": lowest,
        "checked": tf.where(checkpoint, lowest, rows["checked"]),
        "best": select(nearer, here, rows["best"]),
        "best_distance": tf.where(nearer, distance, rows["best_distance"]),
        "done": stalled | (fooled & (distance <= ball.epsilon)),
    }
