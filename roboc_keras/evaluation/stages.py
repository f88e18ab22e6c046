"""Stages: the attacks and proofs that decide examples. Evaluation runs both through one interface."""

import dataclasses
import math
import numbers
import sys
import threading
import weakref
from typing import ClassVar, NamedTuple, Protocol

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


class Pace(NamedTuple):
    """How a proof goes through the open examples. It takes first those that are furthest from a break.

    Attributes:
        patience: It stops after this many failures in a row, plus one for each example that it has proved.
        per_thread: If not 0, every core takes chunks of this many examples.
        seconds: The time limit for each example, if there is one.
    """

    patience: float = math.inf
    per_thread: int = 0
    seconds: float = 0


LATE = sys.maxsize
"""As `after_attacks`: before the default suite's third round, and after every attack of any other suite."""


class Proof(Stage, Protocol):
    """It may also have a method `pace(examples)`, which gives its `Pace` for that many open examples."""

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

    def pace(self, examples: int) -> Pace:
        return Pace(patience=256)


@dataclasses.dataclass(frozen=True)
class LinearBounds:
    """They wait for the first attack, which breaks most of the examples that can be broken."""

    name = "linear bounds"
    budget = "fixed work"
    needs_gradients = False
    after_attacks: ClassVar[float] = 1
    optimise: ClassVar[bool] = False

    def __call__(self, model: ModelUnderTest, chunk: Chunk) -> Outcome:
        try:
            verifier = verifier_of(model, chunk.images)
        except bounds.TooLarge:
            return Outcome(np.zeros(len(chunk.labels), bool))
        examples = zip(chunk.images, chunk.labels, strict=True)
        return Outcome(
            np.array([verifier.proves(x, y, chunk.ball, optimise=self.optimise) for x, y in examples])
        )

    def pace(self, examples: int) -> Pace:
        return Pace(patience=4 + examples // 100, per_thread=2)


@dataclasses.dataclass(frozen=True)
class OptimisedBounds(LinearBounds):
    """Linear bounds with optimised slopes and a few splits, which cost less than the longest attacks."""

    name = "optimised bounds"
    after_attacks = LATE
    optimise = True

    def pace(self, examples: int) -> Pace:
        return Pace(patience=8 + examples // 100, per_thread=2)


@dataclasses.dataclass(frozen=True)
class Branching:
    """Branch and bound, for up to `seconds` on each example."""

    seconds: float
    name = "branching"
    needs_gradients = False
    after_attacks = math.inf

    @property
    def budget(self) -> str:
        return f"{self.seconds:g} s each"

    def __call__(self, model: ModelUnderTest, chunk: Chunk) -> Outcome:
        verifier, examples = verifier_of(model, chunk.images), zip(chunk.images, chunk.labels, strict=True)
        decided = [verifier.decide(image, label, chunk.ball, self.seconds) for image, label in examples]
        return Outcome(*map(np.array, zip(*decided, strict=True)))

    def pace(self, examples: int) -> Pace:
        return Pace(per_thread=1, seconds=self.seconds)


_VERIFIERS: weakref.WeakKeyDictionary[ModelUnderTest, bounds.Verifier] = weakref.WeakKeyDictionary()
_BUILDING = threading.Lock()


def verifier_of(model: ModelUnderTest, images: np.ndarray) -> bounds.Verifier:
    """The one that all stages and threads of an evaluation share. Raises `bounds.TooLarge`."""
    with _BUILDING:
        if model not in _VERIFIERS:
            _VERIFIERS[model] = bounds.Verifier(model.classifier, images)
        return _VERIFIERS[model]


PROOFS: tuple[Proof, ...] = (Intervals(), LinearBounds(), OptimisedBounds())
"""The proofs that every evaluation tries, unless the classifier allows none."""


def proofs(seconds: float) -> tuple[Proof, ...]:
    """The proofs of an evaluation that may spend `seconds` on branching for each open example."""
    if isinstance(seconds, bool) or not isinstance(seconds, numbers.Real) or not 0 <= seconds < math.inf:
        raise ValueError(f"`prove` must be the seconds for each open example, 0 or more, but is {seconds!r}.")
    return (*PROOFS, Branching(float(seconds))) if seconds else PROOFS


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
