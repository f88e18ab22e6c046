"""Auto-PGD, which tunes its own step size (Croce and Hein, 2020; for L1, Croce and Hein, 2021)."""

import dataclasses
import functools
from typing import ClassVar

import numpy as np
import tensorflow as tf

from roboc_keras.attacks import losses
from roboc_keras.attacks.base import Attack
from roboc_keras.attacks.compiled import CompiledClassifier, LogitsOf, Rows
from roboc_keras.attacks.search import search, select
from roboc_keras.attacks.survivors import on_survivors
from roboc_keras.balls import L1, Ball, sparse_step
from roboc_keras.per_example import followed, scaled, total


@dataclasses.dataclass(frozen=True)
class APGD(Attack):
    """`restarts` runs of `steps` steps at each target, each on the examples still standing.

    The targets are the `targets` highest wrong classes after the first `skip_targets`; with 0 the loss is
    untargeted. `samples` averages every gradient over that many passes, for a random classifier.
    `step_size` is the first step, in pixel units: by default 2 ε, or ε in L1.
    Returns the first misclassified point, or else the best one.
    """

    steps: int = 100
    loss: str = "ce"
    targets: int = 0
    skip_targets: int = 0
    restarts: int = 1
    samples: int = 1
    step_size: float | None = None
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

    @property
    def name(self) -> str:
        if not self.targets:
            return f"apgd-{self.loss}"
        return "apgd-t" if self.loss == "dlr" else f"apgd-t-{self.loss}"

    def _search(self, victim: CompiledClassifier, rows: Rows, random: np.random.Generator) -> np.ndarray:
        run = self._run_l1 if isinstance(self.ball, L1) else self._run
        return on_survivors(
            victim,
            rows,
            functools.partial(run, victim, random),
            restarts=self.restarts,
            targets=self.targets,
            skip_targets=self.skip_targets,
            samples=self.samples,
        )

    def _run(self, victim: CompiledClassifier, random: np.random.Generator, rows: Rows) -> np.ndarray:
        images, ball = rows["images"], self.ball
        start = rows.get("candidate")
        if start is None:
            noise = (
                random.uniform(-1, 1, images.shape)
                if ball.name == "linf"
                else random.normal(size=images.shape)
            )
            start = ball.shrink(images, images + ball.epsilon * ball.unit(noise.astype(np.float32))).numpy()
        rows = _first_rows(rows, start, 2 * ball.epsilon if self.step_size is None else self.step_size)
        rows |= {
            "previous": start,
            "last_loss": np.full(len(images), np.inf, np.float32),
            "checked_loss": rows["best_loss"],
            "rises": np.zeros(len(images), np.float32),
            "halved": np.ones(len(images), bool),
        }
        windows = checkpoint_windows(self.steps)
        return search(victim, _step, rows, self.steps + 1, ball=ball, windows=windows, **self._probing)

    def _run_l1(self, victim: CompiledClassifier, random: np.random.Generator, rows: Rows) -> np.ndarray:
        images = rows["images"]
        best, phases = rows.get("candidate"), [(1, self.steps)]
        if best is None:
            # Larger balls first: they show which pixels matter.
            best = images + random.standard_normal(images.shape, np.float32)
            early = 3 * self.steps // 10
            phases = [(3, early), (2, early), (1, self.steps - 2 * early)]
        for radius, steps in phases:
            ball = L1(radius * self.ball.epsilon)
            start = ball.project(images, best).numpy()
            step_size = float(ball.epsilon if self.step_size is None else radius * self.step_size)
            changed = np.count_nonzero(start != images, axis=(1, 2, 3)).astype(np.float32)
            phase = _first_rows(rows, start, step_size) | {"changed": changed}
            schedule = {"full_step": step_size, "period": max(steps // 25, 1), "radius": radius}
            best = search(victim, _step_l1, phase, steps + 1, ball=ball, **schedule, **self._probing)
        return best

    @property
    def _probing(self) -> Rows:
        return {"loss": self.loss, "samples": self.samples if self.samples > 1 else None}


def checkpoint_windows(steps: int) -> np.ndarray:
    """For each step count, the length of the window that ends there, or 0 if it is no checkpoint."""
    window, shrink, least = (max(steps * percent // 100, 1) for percent in (22, 3, 6))
    windows, end = np.zeros(steps + 1, np.float32), window
    while end <= steps:
        windows[end] = window
        window = max(window - shrink, least)
        end += window
    return windows


def _first_rows(rows: Rows, start: np.ndarray, step_size: float) -> Rows:
    return rows | {
        "candidate": start,
        "best": start,
        "best_gradient": np.zeros_like(start),
        "best_loss": np.full(len(start), -np.inf, np.float32),
        "step_size": np.full(len(start), step_size, np.float32),
    }


def _step(
    logits_of: LogitsOf,
    rows: Rows,
    index: tf.Tensor,
    ball: Ball,
    windows: tf.Tensor,
    loss: str,
    samples: tf.Tensor,
) -> Rows:
    value, gradient, fooled = _probe(logits_of, rows, loss, samples)
    new = _with_best(rows, value, gradient, fooled)

    window = windows[index]
    checkpoint = window > 0
    rises = rows["rises"] + tf.cast(value > rows["last_loss"], tf.float32)
    stalled = ~rows["halved"] & (new["best_loss"] <= rows["checked_loss"])
    halve = checkpoint & ((rises <= 0.75 * window) | stalled)
    step_size = tf.where(halve, rows["step_size"] / 2, rows["step_size"])
    here = select(halve, new["best"], rows["candidate"])
    gradient = select(halve, new["best_gradient"], gradient)

    gradient = gradient if ball.name == "linf" else followed(gradient, here)
    aim = ball.shrink(rows["images"], here + scaled(ball.direction(gradient), step_size))
    momentum = tf.where(index > 0, 0.25, 0.0)
    moved = aim + momentum * (2 * here - rows["previous"] - aim)
    return new | {
        "candidate": ball.shrink(rows["images"], moved),
        "previous": here,
        "step_size": step_size,
        "last_loss": value,
        "rises": tf.where(checkpoint, 0.0, rises),
        "halved": tf.where(checkpoint, halve, rows["halved"]),
        "checked_loss": tf.where(checkpoint, new["best_loss"], rows["checked_loss"]),
    }


def _step_l1(
    logits_of: LogitsOf,
    rows: Rows,
    index: tf.Tensor,
    ball: Ball,
    full_step: tf.Tensor,
    period: tf.Tensor,
    radius: tf.Tensor,
    loss: str,
    samples: tf.Tensor,
) -> Rows:
    value, gradient, fooled = _probe(logits_of, rows, loss, samples)
    new = _with_best(rows, value, gradient, fooled & (radius <= 1))

    checkpoint = (index > 0) & tf.equal(index % period, 0)
    changed = total(tf.cast(tf.not_equal(new["best"], rows["images"]), tf.float32))
    changed = tf.where(checkpoint, changed, rows["changed"])
    sparser = changed < 0.95 * rows["changed"]
    step_size = tf.where(checkpoint, tf.maximum(rows["step_size"] / 1.5, full_step / 10), rows["step_size"])
    step_size = tf.where(sparser, full_step, step_size)
    here = select(sparser, new["best"], rows["candidate"])
    gradient = select(sparser, new["best_gradient"], gradient)

    count = tf.maximum(tf.cast(tf.math.ceil(changed / 1.5), tf.int32), 1)
    moved = here + scaled(sparse_step(followed(gradient, here), count), step_size)
    return new | {
        "candidate": ball.project(rows["images"], moved),
        "step_size": step_size,
        "changed": changed,
    }


def _with_best(rows: Rows, value: tf.Tensor, gradient: tf.Tensor, fooled: tf.Tensor) -> Rows:
    better = (value > rows["best_loss"]) | fooled
    return {
        "best": select(better, rows["candidate"], rows["best"]),
        "best_gradient": select(better, gradient, rows["best_gradient"]),
        "best_loss": tf.where(better, value, rows["best_loss"]),
        "done": fooled,
    }


def _probe(logits_of: LogitsOf, rows: Rows, loss: str, samples: tf.Tensor | None) -> tuple[tf.Tensor, ...]:
    """Loss and gradient, summed over `samples` passes; fooled only if every pass is, not by luck."""
    candidate = rows["candidate"]
    if samples is None:
        return losses.probe(logits_of, candidate, rows, loss)

    def add(values: tf.Tensor, gradients: tf.Tensor, always: tf.Tensor) -> tuple[tf.Tensor, ...]:
        value, gradient, fooled = losses.probe(logits_of, candidate, rows, loss)
        return values + value, gradients + followed(gradient, candidate), always & fooled

    nothing = (tf.zeros_like(rows["best_loss"]), tf.zeros_like(candidate), tf.ones_like(rows["done"]))
    return tf.while_loop(lambda *_: True, add, nothing, maximum_iterations=samples, parallel_iterations=1)
