"""Projected gradient descent (Madry et al., 2018), and the attacks that are special cases of it."""

import dataclasses
from collections.abc import Callable
from typing import Any, ClassVar, NamedTuple

import numpy as np
import tensorflow as tf

from roboc_keras.attacks import losses
from roboc_keras.attacks.base import Attack, stateless_seed
from roboc_keras.attacks.compiled import CompiledClassifier, LogitsOf
from roboc_keras.attacks.examples import Examples
from roboc_keras.attacks.loop import run_steps
from roboc_keras.balls import L1, L2, Ball
from roboc_keras.per_example import finite_gradient

LossOf = Callable[[tf.Tensor], tf.Tensor]


@dataclasses.dataclass(frozen=True)
class PGD(Attack):
    """`steps` uphill steps of length `step_size`, in pixel units.

    By default they are 2.5 ε / steps long in Linf. In L1 and L2, where one pixel may move by far more than
    such a step, they fall evenly towards zero from 5 ε / (steps + 1), or from ε / 2 if that is longer.

    Returns the last point, as is the custom. With `early_stop` it returns the first successful one, and
    spends nothing more on that example.
    """

    steps: int = 40
    step_size: float | None = None
    random_start: bool = True
    loss: str = "ce"
    early_stop: bool = False
    takes_target: ClassVar[bool] = True
    resumes: ClassVar[bool] = True

    def __post_init__(self) -> None:
        super().__post_init__()
        self._require_counts("steps")
        losses.require_loss(self.loss)
        if self.step_size is not None:
            self._require_size("step_size")

    @property
    def name(self) -> str:
        return f"pgd{self.steps}"

    @property
    def ascent_steps(self) -> int:
        return self.steps

    @property
    def schedule(self) -> tuple[float, float]:
        """The length of the first step, and how much shorter each next one is."""
        return self._default_schedule if self.step_size is None else (float(self.step_size), 0.0)

    @property
    def _default_schedule(self) -> tuple[float, float]:
        if self.ball.name == "linf":
            return even_step(self.ball.epsilon, self.steps), 0.0
        first = max(5 / (self.steps + 1), 0.5) * self.ball.epsilon
        return first, first / self.steps

    def maximise(
        self,
        loss_of: LossOf,
        images: tf.Tensor,
        *,
        seed: tf.Tensor,
        start: tf.Tensor | None = None,
        radius: float | tf.Tensor = 1.0,
    ) -> tf.Tensor:
        """Climb `loss_of(candidates) -> (batch,)` inside the caller's graph, taking no weight gradients.

        `seed` is an int32 `(2,)` stateless seed. `start`, if given, is projected into the ball and replaces
        the random start. `radius` multiplies epsilon and the step size.
        """
        images, radius = tf.cast(images, tf.float32), tf.cast(radius, tf.float32)
        ball = dataclasses.replace(self._geometry, epsilon=radius * self.ball.epsilon)
        if start is not None:
            start = ball.project(images, tf.cast(start, tf.float32))
        else:
            start = ball.random_start(images, seed) if self.random_start else images
        return _ascend(loss_of, images, start, ball, radius * tf.constant(self.schedule), self.steps)

    @property
    def _geometry(self) -> Ball:
        return self.ball

    def perturb(
        self, classifier: CompiledClassifier, examples: Examples, random: np.random.Generator
    ) -> np.ndarray:
        start = examples.start
        if start is None:
            start = examples.images
            if self.random_start:
                start = self.ball.random_start(start, stateless_seed(random)).numpy()
        settings: dict[str, Any] = {
            "ball": self._geometry,
            "schedule": np.array(self.schedule),
            "loss": self.loss,
        }
        if self.early_stop:
            state = _State(candidate=start, best=start)
            return run_steps(classifier, _step_or_stop, examples, state, self.steps + 1, **settings)
        return classifier.map(_all_steps, examples._replace(start=start), steps=self.steps, **settings)


@dataclasses.dataclass(frozen=True)
class FGSM(PGD):
    """One step of length ε from the clean image (Goodfellow et al., 2015)."""

    steps: int = 1
    random_start: bool = False

    @property
    def name(self) -> str:
        return "fgsm"

    @property
    def _default_schedule(self) -> tuple[float, float]:
        return self.ball.epsilon, 0.0


@dataclasses.dataclass(frozen=True)
class SLIDE(PGD):
    """Sparse L1 descent (Tramèr and Boneh, 2019) from the clean image, with the exact projection."""

    steps: int = 50
    random_start: bool = False
    norms: ClassVar[tuple[str, ...]] = ("l1",)

    @property
    def name(self) -> str:
        return "slide"


@dataclasses.dataclass(frozen=True)
class DensePGD(PGD):
    """The L2 and L1 PGD of foolbox and of the paper's tables: follow the whole gradient, rescale, then clip.

    It is weaker than `PGD`: much weaker in L1, where it spreads its budget over all pixels.
    """

    steps: int = 50
    norms: ClassVar[tuple[str, ...]] = ("l2", "l1")

    @property
    def name(self) -> str:
        return f"dense-pgd{self.steps}"

    @property
    def _default_schedule(self) -> tuple[float, float]:
        return even_step(self.ball.epsilon, self.steps), 0.0

    @property
    def _geometry(self) -> Ball:
        return (_DenseL1 if isinstance(self.ball, L1) else _DenseL2)(self.ball.epsilon)


class _Dense(Ball):
    project = Ball.shrink

    def direction(self, gradient: tf.Tensor, at: tf.Tensor | None = None) -> tf.Tensor:
        return self.unit(finite_gradient(gradient, at))


class _DenseL2(_Dense, L2): ...


class _DenseL1(_Dense, L1): ...


def even_step(epsilon: float, steps: int) -> float:
    """A length with which `steps` steps can cross the ball."""
    return 2.5 * epsilon / steps


def _ascend(
    loss_of: LossOf, images: tf.Tensor, start: tf.Tensor, ball: Ball, schedule: tf.Tensor, steps: int
) -> tf.Tensor:
    def step(index: tf.Tensor, candidate: tf.Tensor) -> list[tf.Tensor]:
        with tf.GradientTape(watch_accessed_variables=False) as tape:
            tape.watch(candidate)
            loss = loss_of(candidate)
        moved = _moved(ball, images, candidate, losses.gradient(tape, loss, candidate), schedule, index)
        moved.set_shape(images.shape)
        return [index + 1, moved]

    start.set_shape(images.shape)
    if isinstance(steps, int) and steps == 1:  # Without a loop, the graph optimiser sees the whole step.
        return tf.stop_gradient(step(0, start)[1])
    _, end = tf.while_loop(lambda *_: True, step, [0, start], maximum_iterations=steps, parallel_iterations=1)
    return tf.stop_gradient(end)


def _moved(
    ball: Ball,
    images: tf.Tensor,
    candidate: tf.Tensor,
    gradient: tf.Tensor,
    schedule: tf.Tensor,
    index: tf.Tensor,
) -> tf.Tensor:
    step_size = schedule[0] - tf.cast(index, tf.float32) * schedule[1]
    return ball.project(images, candidate + step_size * ball.direction(gradient, candidate))


def _all_steps(
    logits_of: LogitsOf, examples: Examples, ball: Ball, schedule: tf.Tensor, steps: int, loss: str
) -> tf.Tensor:
    def loss_of(candidate: tf.Tensor) -> tf.Tensor:
        return losses.objective(loss, logits_of(candidate), examples)

    return _ascend(loss_of, examples.images, examples.start, ball, schedule, steps)


class _State(NamedTuple):
    candidate: Any
    """The next point to classify."""
    best: Any
    """The last point that was classified."""


def _step_or_stop(
    logits_of: LogitsOf,
    examples: Examples,
    state: _State,
    index: tf.Tensor,
    ball: Ball,
    schedule: tf.Tensor,
    loss: str,
) -> tuple[_State, tf.Tensor]:
    _, gradient, success = losses.probe(logits_of, state.candidate, examples, loss)
    moved = _moved(ball, examples.images, state.candidate, gradient, schedule, index)
    return _State(candidate=moved, best=state.candidate), success
