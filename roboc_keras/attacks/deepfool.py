"""DeepFool, which steps to the nearest linearised decision boundary (Moosavi-Dezfooli et al., 2016)."""

import dataclasses
from typing import ClassVar

import numpy as np
import tensorflow as tf

from roboc_keras.attacks import losses
from roboc_keras.attacks.base import Attack
from roboc_keras.attacks.compiled import CompiledClassifier, LogitsOf, Rows
from roboc_keras.attacks.search import search, select
from roboc_keras.attacks.survivors import wrong_classes
from roboc_keras.balls import Ball
from roboc_keras.per_example import clip, finite, followed, scaled, total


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

    def _search(self, victim: CompiledClassifier, rows: Rows, random: np.random.Generator) -> np.ndarray:
        images = rows["images"]
        rivals = wrong_classes(victim.logits(images), rows["labels"])[:, : self.targets]
        rows |= {"rivals": rivals, "best": images, "travelled": np.zeros_like(images)}
        found = search(victim, _step, rows, self.steps, ball=self.ball, overshoot=float(self.overshoot))
        return self.ball.shrink(images, found).numpy()


def _step(logits_of: LogitsOf, rows: Rows, index: tf.Tensor, ball: Ball, overshoot: tf.Tensor) -> Rows:
    here = rows["best"]
    with tf.GradientTape(persistent=True, watch_accessed_variables=False) as tape:
        tape.watch(here)
        logits = logits_of(here)
        margins = [
            losses.margin(logits, rows["labels"], rival) for rival in tf.unstack(rows["rivals"], axis=1)
        ]

    nearest, move = tf.fill(tf.shape(rows["labels"]), np.inf), tf.zeros_like(here)
    for margin in margins:
        normal = followed(losses.gradient(tape, margin, here), here)
        direction = ball.direction(normal)
        distance = tf.abs(margin) / total(normal * direction)  # The divisor is the normal's dual norm.
        nearer = distance < nearest
        nearest = tf.where(nearer, distance, nearest)
        move = select(nearer, scaled(direction, distance + 1e-4), move)

    travelled = finite(rows["travelled"] + move)
    fooled = losses.fooled(logits, rows["labels"])
    moved = clip(rows["images"] + (1 + overshoot) * travelled)
    return {"best": select(fooled, here, moved), "travelled": travelled, "done": fooled}
