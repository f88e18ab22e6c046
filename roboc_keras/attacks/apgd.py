"""Auto-PGD, which tunes its own step size (Croce and Hein, 2020; for L1, Croce and Hein, 2021)."""

import dataclasses
import functools
from typing import Any, ClassVar, NamedTuple

import numpy as np
import tensorflow as tf

from roboc_keras.attacks import losses
from roboc_keras.attacks.base import Attack
from roboc_keras.attacks.compiled import CompiledClassifier, LogitsOf, require_precision
from roboc_keras.attacks.examples import Examples
from roboc_keras.attacks.loop import run_steps, select
from roboc_keras.attacks.restarts import best_of_runs
from roboc_keras.balls import L1, Ball, sparse_step, unblocked
from roboc_keras.per_example import finite_gradient, scaled, sum_each


@dataclasses.dataclass(frozen=True)
class APGD(Attack):
    """`restarts` runs of `steps` steps at each target, each on the examples not yet broken.

    The targets are the `targets` highest wrong classes after the first `skip_targets`; with 0 the loss is
    untargeted. `samples` averages every gradient over that many passes, for a random classifier.
    `step_size` is the first step, in pixel units: by default 2 ε, or ε in L1. With
    `precision="bfloat16"` the steps use that type, and each run's result is still judged in float32.
    Returns the first successful point, or else the one with the highest loss.
    """

    steps: int = 100
    loss: str = "ce"
    targets: int = 0
    skip_targets: int = 0
    restarts: int = 1
    samples: int = 1
    step_size: float | None = None
    precision: str = "float32"
    resumes: ClassVar[bool] = True

    def __post_init__(self) -> None:
        super().__post_init__()
        self._require_counts("steps", "restarts", "samples")
        self._require_counts("targets", "skip_targets", least=0)
        if self.skip_targets and not self.targets:
            raise ValueError(
                f"`skip_targets` is {self.skip_targets}, but there are none to skip. Set `targets`."
            )
        losses.require_loss(self.loss)
        if self.step_size is not None:
            self._require_size("step_size")
        require_precision(self.precision)

    @property
    def name(self) -> str:
        if not self.targets:
            return f"apgd-{self.loss}"
        return "apgd-t" if self.loss == "dlr" else f"apgd-t-{self.loss}"

    @property
    def takes_target(self) -> bool:  # type: ignore[override]
        """With `targets`, the attack chooses its own."""
        return not self.targets

    @property
    def ascent_steps(self) -> int:
        return self.steps

    def caveat(self, classes: int) -> str | None:
        needed = losses.classes_for_dlr(targeted=self.targets > 0)
        if self.loss != "dlr" or classes >= needed:
            return None
        return (
            f"The DLR loss of {self.name} needs {needed} classes and the classifier has {classes}, so the "
            "plain margin took its place."
        )

    def perturb(
        self, classifier: CompiledClassifier, examples: Examples, random: np.random.Generator
    ) -> np.ndarray:
        run = self._run_l1 if isinstance(self.ball, L1) else self._run
        return best_of_runs(
            classifier,
            examples,
            functools.partial(run, classifier, random),
            restarts=self.restarts,
            targets=self.targets,
            skip_targets=self.skip_targets,
            samples=self.samples,
        )

    def _run(
        self, classifier: CompiledClassifier, random: np.random.Generator, examples: Examples
    ) -> np.ndarray:
        images, start, ball = examples.images, examples.start, self.ball
        if start is None:
            noise = (
                random.uniform(-1, 1, images.shape)
                if ball.name == "linf"
                else random.normal(size=images.shape)
            )
            start = ball.shrink(images, images + ball.epsilon * ball.unit(noise.astype(np.float32))).numpy()
        each = functools.partial(np.full, len(images), dtype=np.float32)
        state = _State(
            candidate=start,
            best=start,
            best_gradient=np.zeros_like(start),
            best_loss=each(-np.inf),
            step_size=each(2 * ball.epsilon if self.step_size is None else self.step_size),
            previous=start,
            previous_loss=each(np.inf),
            rises=each(0),
            checkpoint_loss=each(-np.inf),
            halved=np.ones(len(images), bool),
        )
        settings = {"ball": ball, "windows": checkpoint_windows(self.steps), **self._loss_settings}
        return run_steps(classifier, _step, examples, state, self.steps + 1, **settings)

    def _run_l1(
        self, classifier: CompiledClassifier, random: np.random.Generator, examples: Examples
    ) -> np.ndarray:
        images, best, phases = examples.images, examples.start, [(1, self.steps)]
        if best is None:
            # Balls of 3 ε and 2 ε come first: they show which pixels matter.
            best = images + random.standard_normal(images.shape, np.float32)
            early = 3 * self.steps // 10
            phases = [(3, early), (2, early), (1, self.steps - 2 * early)]
        each = functools.partial(np.full, len(images), dtype=np.float32)
        for radius, steps in phases:
            ball = L1(radius * self.ball.epsilon)
            start = ball.project(images, best).numpy()
            step_size = float(ball.epsilon if self.step_size is None else radius * self.step_size)
            state = _StateL1(
                candidate=start,
                best=start,
                best_gradient=np.zeros_like(start),
                best_loss=each(-np.inf),
                step_size=each(step_size),
                changed=(start != images).reshape(len(images), -1).sum(axis=1, dtype=np.float32),
            )
            settings = {"ball": ball, "full_step": step_size, "period": max(steps // 25, 1), "radius": radius}
            best = run_steps(
                classifier, _step_l1, examples, state, steps + 1, **settings, **self._loss_settings
            )
        return best

    @property
    def _loss_settings(self) -> dict[str, Any]:
        samples = self.samples if self.samples > 1 else None
        return {"loss": self.loss, "samples": samples, "precision": self.precision}


def checkpoint_windows(steps: int) -> np.ndarray:
    """For each step count, the length of the window that ends there, or 0 if it is no checkpoint."""
    window, shrink, shortest = (max(steps * percent // 100, 1) for percent in (22, 3, 6))
    windows, end = np.zeros(steps + 1, np.float32), window
    while end <= steps:
        windows[end] = window
        window = max(window - shrink, shortest)
        end += window
    return windows


class _State(NamedTuple):
    candidate: Any
    best: Any
    best_gradient: Any
    best_loss: Any
    step_size: Any
    previous: Any
    """The point before `candidate`, for momentum."""
    previous_loss: Any
    rises: Any
    """How many steps since the last checkpoint have raised the loss."""
    checkpoint_loss: Any
    """`best_loss` at the last checkpoint."""
    halved: Any
    """Whether the last checkpoint halved the step size."""


class _StateL1(NamedTuple):
    candidate: Any
    best: Any
    best_gradient: Any
    best_loss: Any
    step_size: Any
    changed: Any
    """How many pixels of `best` differed from the clean image at the last checkpoint."""


def _step(
    logits_of: LogitsOf,
    examples: Examples,
    state: _State,
    index: tf.Tensor,
    ball: Ball,
    windows: tf.Tensor,
    loss: str,
    samples: tf.Tensor | None,
) -> tuple[_State, tf.Tensor]:
    value, gradient, success = _probe(logits_of, state.candidate, examples, loss, samples)
    state = _with_best(state, value, gradient, success)

    # At a checkpoint, an example whose loss rose too rarely returns to its best point with half the step.
    window = windows[index]
    checkpoint = window > 0
    rises = state.rises + tf.cast(value > state.previous_loss, tf.float32)
    stalled = ~state.halved & (state.best_loss <= state.checkpoint_loss)
    halve = checkpoint & ((rises <= 0.75 * window) | stalled)
    step_size = tf.where(halve, state.step_size / 2, state.step_size)
    here = select(halve, state.best, state.candidate)
    gradient = select(halve, state.best_gradient, gradient)

    gradient = gradient if ball.name == "linf" else finite_gradient(gradient, here)
    aim = ball.shrink(examples.images, here + scaled(ball.direction(gradient), step_size))
    momentum = tf.where(index > 0, 0.25, 0.0)
    moved = aim + momentum * (2 * here - state.previous - aim)
    state = state._replace(
        candidate=ball.shrink(examples.images, moved),
        step_size=step_size,
        previous=here,
        previous_loss=value,
        rises=tf.where(checkpoint, 0.0, rises),
        checkpoint_loss=tf.where(checkpoint, state.best_loss, state.checkpoint_loss),
        halved=tf.where(checkpoint, halve, state.halved),
    )
    return state, success


def _step_l1(
    logits_of: LogitsOf,
    examples: Examples,
    state: _StateL1,
    index: tf.Tensor,
    ball: Ball,
    full_step: tf.Tensor,
    period: tf.Tensor,
    radius: tf.Tensor,
    loss: str,
    samples: tf.Tensor | None,
) -> tuple[_StateL1, tf.Tensor]:
    value, gradient, success = _probe(logits_of, state.candidate, examples, loss, samples)
    success &= radius <= 1  # A point of a larger ball does not count.
    state = _with_best(state, value, gradient, success)

    # At a checkpoint the step shrinks, unless the best point has grown sparser: then it restarts from there.
    checkpoint = (index > 0) & tf.equal(index % period, 0)
    changed = sum_each(tf.cast(tf.not_equal(state.best, examples.images), tf.float32))
    changed = tf.where(checkpoint, changed, state.changed)
    sparser = changed < 0.95 * state.changed
    step_size = tf.where(checkpoint, tf.maximum(state.step_size / 1.5, full_step / 10), state.step_size)
    step_size = tf.where(sparser, full_step, step_size)
    here = select(sparser, state.best, state.candidate)
    gradient = select(sparser, state.best_gradient, gradient)

    count = tf.maximum(tf.cast(tf.math.ceil(changed / 1.5), tf.int32), 1)
    moved = here + scaled(sparse_step(unblocked(finite_gradient(gradient, here), here), count), step_size)
    candidate = ball.project(examples.images, moved)
    return state._replace(candidate=candidate, step_size=step_size, changed=changed), success


def _with_best[AnyState: (_State, _StateL1)](
    state: AnyState, value: tf.Tensor, gradient: tf.Tensor, success: tf.Tensor
) -> AnyState:
    better = (value > state.best_loss) | success
    return state._replace(
        best=select(better, state.candidate, state.best),
        best_gradient=select(better, gradient, state.best_gradient),
        best_loss=tf.where(better, value, state.best_loss),
    )


def _probe(
    logits_of: LogitsOf, candidate: tf.Tensor, examples: Examples, loss: str, samples: tf.Tensor | None
) -> tuple[tf.Tensor, ...]:
    """Loss and gradient, summed over `samples` passes. It is a success only if every pass is one."""
    if samples is None:
        return losses.probe(logits_of, candidate, examples, loss)

    def add(values: tf.Tensor, gradients: tf.Tensor, always: tf.Tensor) -> tuple[tf.Tensor, ...]:
        value, gradient, success = losses.probe(logits_of, candidate, examples, loss)
        return values + value, gradients + finite_gradient(gradient, candidate), always & success

    labels = examples.labels
    nothing = (tf.zeros_like(labels, tf.float32), tf.zeros_like(candidate), tf.ones_like(labels, tf.bool))
    return tf.while_loop(lambda *_: True, add, nothing, maximum_iterations=samples, parallel_iterations=1)
