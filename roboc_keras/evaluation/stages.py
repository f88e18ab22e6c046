"""Stages: the attacks and proofs that decide examples. Evaluation runs both through one interface."""

import dataclasses
import math
import numbers
from typing import NamedTuple, Protocol

import numpy as np

from roboc_keras import bounds
from roboc_keras.attacks import Attack
from roboc_keras.balls import Ball
from roboc_keras.evaluation.model_under_test import ModelUnderTest


class Chunk(NamedTuple):
    """Some open examples. `images` are float32 in [0, 1]. An attack carries on from `start`, if any."""

    images: np.ndarray
    labels: np.ndarray
    ball: Ball
    seed: int
    start: np.ndarray | None = None


class Outcome(NamedTuple):
    """For each example: whether it is proved, and the worst image that the stage found, if it looks for any.

    An example is broken if the model itself misclassifies that image. If neither holds, it stays open.
    """

    proved: np.ndarray
    images: np.ndarray | None = None


class Stage(Protocol):
    """Outcomes are journalled under the stage's `repr`, which must therefore show all of its settings."""

    @property
    def name(self) -> str: ...

    @property
    def budget(self) -> str: ...

    @property
    def needs_gradients(self) -> bool: ...

    def __call__(self, model: ModelUnderTest, chunk: Chunk) -> Outcome: ...


class Proof(Stage, Protocol):
    @property
    def after_attacks(self) -> float:
        """How many attacks run first. The costlier the proof, the more: `math.inf` puts it last."""


@dataclasses.dataclass(frozen=True)
class Intervals:
    """Interval bounds, which cost less than any attack."""

    name = "intervals"
    budget = "1 pass"
    needs_gradients = False
    after_attacks = 0

    def __call__(self, model: ModelUnderTest, chunk: Chunk) -> Outcome:
        images, labels, ball = chunk.images, chunk.labels, chunk.ball
        return Outcome(bounds.certify(model.classifier, images, labels, ball, batch_size=model.batch_size))


PROOFS: tuple[Proof, ...] = (Intervals(),)
"""The proofs that every evaluation tries, unless the classifier allows none."""


def proofs(seconds: float) -> tuple[Proof, ...]:
    """The proofs of an evaluation that may spend `seconds` on branching for each open example."""
    if isinstance(seconds, bool) or not isinstance(seconds, numbers.Real) or not 0 <= seconds < math.inf:
        raise ValueError(f"`prove` must be the seconds for each open example, 0 or more, but is {seconds!r}.")
    return PROOFS


@dataclasses.dataclass(frozen=True)
class AttackStage:
    attack: Attack

    @property
    def name(self) -> str:
        return self.attack.name

    @property
    def budget(self) -> str:
        return self.attack.budget

    @property
    def needs_gradients(self) -> bool:
        return self.attack.needs_gradients

    def __call__(self, model: ModelUnderTest, chunk: Chunk) -> Outcome:
        images, labels, _, seed, start = chunk
        attacked = model.compiled.classifier
        found = self.attack(attacked, images, labels, seed=seed, batch_size=model.batch_size, start=start)
        return Outcome(np.zeros(len(labels), bool), found)
