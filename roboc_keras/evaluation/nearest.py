"""Searches for the nearest misclassified image. Each example has a radius of its own, which shrinks."""

import dataclasses
import math
from typing import Any, NamedTuple

import numpy as np
import tensorflow as tf

from roboc_keras.attacks import Square, losses
from roboc_keras.attacks.compiled import LogitsOf
from roboc_keras.attacks.examples import Examples, take
from roboc_keras.attacks.loop import run_steps, select
from roboc_keras.attacks.restarts import wrong_classes
from roboc_keras.balls import Ball, Linf
from roboc_keras.evaluation.model_under_test import ModelUnderTest, predicted
from roboc_keras.per_example import broadcastable, finite_gradient, scaled


class Descent(NamedTuple):
    """`steps` of PGD in a ball that is smaller, by the share `shrink`, than the nearest break so far.

    `shrink` and the step size fall towards 0. The loss aims at the wrong class of this `rank`, or at any.
    """

    steps: int
    shrink: float
    rank: int | None = None


DESCENTS = (Descent(24, 0.4), Descent(14, 0.1, rank=0), Descent(14, 0.1, rank=1))
HALVINGS = 7
QUERIES = 1000
_GROWTH = 1.5
"""Until a descent finds a break, its radius grows by this factor in each step."""
_LEAST_SHRINK, _LEAST_STEP = 0.004, 0.03
_FIRST_QUERY = 500
"""Square enters its schedule here, since larger windows would undo the break that it starts from."""
_RUNG, _LOWEST_RUNG = 2**0.25, -40
"""Square's radii are ε times the powers of `_RUNG`, down to about ε/1,000."""


class Search:
    """The nearest breaks so far of some examples, which each method tries to bring nearer.

    `ball` gives the norm, and the radius that the evaluation has searched already.

    Attributes:
        found: For each example an image that the model misclassifies, or else the clean image.
        distances: How far that lies from the clean image; infinite if there is none yet.
    """

    def __init__(self, model: ModelUnderTest, images: np.ndarray, labels: np.ndarray, ball: Ball) -> None:
        self._model, self._ball = model, ball
        self._examples = Examples(images, labels.astype(np.int32))
        self.found, self.distances = images.copy(), np.full(len(images), np.inf, np.float32)

    def offer(self, candidates: np.ndarray, rows: np.ndarray | None = None) -> np.ndarray:
        """Keep each candidate that is nearer, and that the model itself misclassifies. Returns their rows."""
        rows = np.arange(len(self.found)) if rows is None else rows
        images, labels = self._examples.images[rows], self._examples.labels[rows]
        distances = self._ball.norm(candidates - images).numpy()
        keep = (distances < self.distances[rows]) & (distances > 0)
        keep[keep] = self._model.predict(candidates[keep]) != labels[keep]
        self.found[rows[keep]], self.distances[rows[keep]] = candidates[keep], distances[keep]
        return rows[keep]

    def bisect(self, nearest_share: float = 0) -> None:
        """Search the straight line from each break back towards its clean image."""
        images, labels = self._examples.images, self._examples.labels

        def at(shares: np.ndarray) -> np.ndarray:
            return (images + scaled(self.found - images, shares).numpy()).clip(0, 1)

        high, width = np.ones(len(images), np.float32), 1 - nearest_share
        for _ in range(HALVINGS):
            width /= 2
            high[predicted(self._model.logits(at(high - width))) != labels] -= width
        self.offer(at(high))

    def descend(self, random: np.random.Generator) -> None:
        compiled, (images, labels) = self._model.compiled, self._examples[:2]
        rivals = wrong_classes(compiled.logits(images), labels)
        for steps, shrink, rank in DESCENTS:
            if rank is not None and rank >= rivals.shape[1]:
                continue
            # Far breaks, such as a blend with another image, are poor places to start from.
            limit = np.minimum(self.distances, self._ball.epsilon or self.distances / 16)
            limit = np.nan_to_num(limit if rank is None else self.distances, posinf=1)
            noise = random.choice(np.array([-1, 1], np.float32), images.shape)
            start = (images + scaled(self._ball.unit(noise), limit).numpy()).clip(0, 1)
            state = _State(start, start, self.found, self.distances, limit)
            examples = self._examples._replace(rival=None if rank is None else rivals[:, rank])
            settings = {"ball": self._ball, "steps": float(steps), "shrink": shrink}
            self.offer(run_steps(compiled, _step, examples, state, steps, **settings))

    def square(self, random: np.random.Generator) -> None:
        """Square at ever smaller radii, on a ladder through `ball`, until it has failed on each example."""
        known = self.distances[np.isfinite(self.distances)]
        if not known.size:
            return
        anchor = self._ball.epsilon or float(known.min())
        # The evaluation has tried harder than this on the examples that it did not break.
        floors = np.where(self.distances > self._ball.epsilon, self._ball.epsilon, 0)
        hopeful = np.isfinite(self.distances)
        for rung in range(math.floor(math.log(known.max() / anchor, _RUNG)), _LOWEST_RUNG, -1):
            radius = anchor * _RUNG**rung
            rows = np.flatnonzero(hopeful & (self.distances > radius * 1.01) & (floors < radius))
            if rows.size:
                images, labels = take(self._examples[:2], rows)
                attack = Square(
                    dataclasses.replace(self._ball, epsilon=radius), QUERIES, first_query=_FIRST_QUERY
                )
                options = {"seed": int(random.integers(2**31)), "batch_size": self._model.batch_size}
                found = attack(
                    self._model.compiled.classifier, images, labels, start=self.found[rows], **options
                )
                hopeful[np.setdiff1d(rows, self.offer(found, rows))] = False


class _State(NamedTuple):
    candidate: Any
    previous: Any
    """The point before `candidate`, for momentum."""
    best: Any
    distance: Any
    """That of `best`, or infinite."""
    limit: Any
    """The largest radius that this step may use."""


def _step(
    logits_of: LogitsOf,
    examples: Examples,
    state: _State,
    index: tf.Tensor,
    ball: Ball,
    steps: tf.Tensor,
    shrink: tf.Tensor,
) -> tuple[_State, tf.Tensor]:
    images, here = examples.images, state.candidate
    _, gradient, fooled = losses.probe(logits_of, here, examples, "margin")
    distance = ball.norm(here - images)
    nearer = fooled & (distance < state.distance)
    distance = tf.where(nearer, distance, state.distance)

    fading = (1 + tf.cos(math.pi * tf.cast(index, tf.float32) / steps)) / 2
    radius = tf.minimum(state.limit, distance * (1 - _LEAST_SHRINK - shrink * fading**2))
    # A Linf ball works on each pixel, and the others on each example.
    around = type(ball)(broadcastable(radius, images) if isinstance(ball, Linf) else radius)
    # A pixel without a gradient moves outwards, where it may meet one, as behind a clipped input.
    gradient = tf.where(tf.equal(gradient, 0), 1e-30 * (here - images), finite_gradient(gradient, here))
    uphill = scaled(ball.direction(gradient, here), radius * (_LEAST_STEP + fading))
    on_surface = images + scaled(ball.unit(here - images), radius)
    candidate = around.project(images, on_surface + uphill + 0.25 * (here - state.previous))
    limit = tf.minimum(state.limit * _GROWTH, tf.cast(tf.size(images[0]), tf.float32))
    return _State(candidate, here, select(nearer, here, state.best), distance, limit), tf.zeros_like(fooled)
