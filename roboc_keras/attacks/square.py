"""Square Attack: a random search that needs no gradients (Andriushchenko et al., 2020).

The L1 version is that of Croce and Hein (2021).
"""

import dataclasses
import functools
import math
from typing import Any, ClassVar, NamedTuple

import numpy as np
import tensorflow as tf

from roboc_keras.attacks import losses
from roboc_keras.attacks.base import Attack, stateless_seed
from roboc_keras.attacks.compiled import CompiledClassifier, LogitsOf, require_precision
from roboc_keras.attacks.examples import Examples
from roboc_keras.attacks.loop import run_steps, select
from roboc_keras.attacks.restarts import best_of_runs
from roboc_keras.balls import L2, Ball, Linf
from roboc_keras.per_example import broadcastable, clip

# The windows' area starts at 80% of the image and halves after each of these queries.
_HALVINGS = (10, 50, 200, 500, 1000, 2000, 4000, 6000, 8000)
_FULL_SCHEDULE = 10_000
# A query draws the corners of two windows, whether to transpose, and then one sign per channel.
_PLACEMENT_DRAWS = 5
_SIGNS = np.array([-1, 1], np.float32)

Pair = list[tf.Tensor]
"""One tensor for the rows, and one for the columns."""


@dataclasses.dataclass(frozen=True)
class Square(Attack):
    """Change one square window per query, and keep the change if it raises the margin.

    The windows shrink as AutoAttack's do. `rescaled` fits their whole schedule into this budget, and
    `first_query` enters it part-way, to carry on from a `start`. Unlike the reference, each example has its
    own windows, and they reach the last row and column. Where a square would not fit, as in a signal,
    the window is a rectangle of the same area. `precision` is as in `APGD`.
    Returns the first successful point, or else the one with the highest margin.
    """

    queries: int = 5000
    restarts: int = 1
    rescaled: bool = False
    first_query: int = 0
    precision: str = "float32"
    takes_target: ClassVar[bool] = True
    resumes: ClassVar[bool] = True
    needs_gradients: ClassVar[bool] = False

    def __post_init__(self) -> None:
        super().__post_init__()
        self._require_counts("queries", "restarts")
        self._require_counts("first_query", least=0)
        require_precision(self.precision)

    @property
    def name(self) -> str:
        return "square"

    @property
    def budget(self) -> str:
        return f"{self.queries} queries"

    @property
    def passes(self) -> int:
        return self.restarts * self.queries

    def perturb(
        self, classifier: CompiledClassifier, examples: Examples, random: np.random.Generator
    ) -> np.ndarray:
        run = functools.partial(self._run, classifier, random)
        return best_of_runs(classifier, examples, run, restarts=self.restarts)

    def _run(
        self, classifier: CompiledClassifier, random: np.random.Generator, examples: Examples
    ) -> np.ndarray:
        images, start = examples.images.reshape(-1, *as_grid(examples.images.shape[1:])), examples.start
        if start is None:
            start = (_stripes if isinstance(self.ball, Linf) else _tiles)(self.ball, images, random)
        start = start.reshape(images.shape)
        state = _State(
            candidate=start,
            best=start,
            best_margin=np.full(len(images), -np.inf, np.float32),
            phases=random.random((len(images), _PLACEMENT_DRAWS + images.shape[3]), np.float32),
        )
        pace = _FULL_SCHEDULE / (self.first_query + self.queries) if self.rescaled else 1.0
        schedule = {"first_query": self.first_query, "pace": pace, "seed": stateless_seed(random)[0]}
        settings = {"ball": self.ball, "precision": self.precision, **schedule}
        best = run_steps(classifier, _step, examples, state, self.queries + 1, **settings)
        return best.reshape(examples.images.shape)


def as_grid(shape: tuple[int, ...]) -> tuple[int, int, int]:
    """The height, width and channels over which windows move, for an input of any rank.

    Outside images, a last axis of up to 4 is taken for channels. The axis before that is the width, and all
    others make up the height.
    """
    has_channels = len(shape) == 3 or (len(shape) > 1 and shape[-1] <= 4)
    *rest, width, channels = shape if has_channels else (*shape, 1)
    return math.prod(rest), width, channels


class _State(NamedTuple):
    candidate: Any
    """The next point to classify. Like `best`, it has the shape of the grid."""
    best: Any
    best_margin: Any
    phases: Any
    """Each example's own offsets to the random numbers that the whole batch shares."""


def _step(
    logits_of: LogitsOf,
    examples: Examples,
    state: _State,
    index: tf.Tensor,
    ball: Ball,
    first_query: tf.Tensor,
    pace: tf.Tensor,
    seed: tf.Tensor,
) -> tuple[_State, tf.Tensor]:
    logits = logits_of(tf.reshape(state.candidate, (-1, *examples.images.shape[1:])))
    margin, success = losses.objective("margin", logits, examples), losses.succeeded(logits, examples)
    better = (margin > state.best_margin) | success
    best = select(better, state.candidate, state.best)

    # One draw per query, shifted by each example's own phase: uniform for each, whatever batch it is in.
    draws = (state.phases + tf.random.stateless_uniform(state.phases.shape[1:], [seed, index])) % 1.0
    sides = window_sides(pace * tf.cast(first_query + index, tf.float32), best.shape, ball)
    signs = tf.where(draws[:, _PLACEMENT_DRAWS:] < 0.5, -1.0, 1.0)
    propose = _paint if isinstance(ball, Linf) else _move_mass
    candidate = propose(ball, tf.reshape(examples.images, (-1, *best.shape[1:])), best, sides, draws, signs)
    best_margin = tf.where(better, margin, state.best_margin)
    return state._replace(candidate=candidate, best=best, best_margin=best_margin), success


def window_sides(query: tf.Tensor, shape: tf.TensorShape, ball: Ball) -> Pair:
    """The height and width of the windows at this query, as floats."""
    height, width = shape[1:3]
    areas = 0.8 * height * width / 2.0 ** np.arange(len(_HALVINGS) + 1)
    # A side is that of a square, or longer if the other side is too short for one.
    sides = np.round(np.maximum(np.sqrt(areas)[:, None], areas[:, None] / [width, height])).astype(int)
    sides = np.maximum(sides, 1) if isinstance(ball, Linf) else np.maximum(sides, 3) | 1
    stage = tf.reduce_sum(tf.cast(tf.constant(_HALVINGS, tf.float32) < query, tf.int32))
    return tf.unstack(tf.gather(np.minimum(sides, [height, width]).astype(np.float32), stage), 2)


def _offsets(shape: tf.TensorShape, sides: Pair, draws: tf.Tensor) -> Pair:
    """Each row's and each column's distance from the corner of a window placed by two `draws`."""
    return [
        tf.range(size, dtype=tf.float32) - tf.floor(draws[:, axis : axis + 1] * (size + 1 - sides[axis]))
        for axis, size in enumerate(shape[1:3])
    ]


def _within(offsets: tf.Tensor, side: tf.Tensor) -> tf.Tensor:
    return tf.cast((offsets >= 0) & (offsets < side), tf.float32)


def _window(offsets: Pair, sides: Pair, values: tf.Tensor) -> tf.Tensor:
    """Images that hold `values`, `(batch, channels)`, inside the window and zero elsewhere."""
    down, across = map(_within, offsets, sides, strict=True)
    height, width, channels = down.shape[1], across.shape[1], values.shape[1]
    line = tf.reshape(across[:, :, None] * values[:, None, :], (-1, 1, width * channels))
    return tf.reshape(down[:, :, None] * line, (-1, height, width, channels))


def _stripes(ball: Ball, images: np.ndarray, random: np.random.Generator) -> np.ndarray:
    """The start in Linf: vertical stripes of ±ε."""
    signs = random.choice(_SIGNS, (len(images), 1, *images.shape[2:]))
    return np.clip(images + np.float32(ball.epsilon) * signs, 0, 1)


def _paint(
    ball: Ball, images: tf.Tensor, best: tf.Tensor, sides: Pair, draws: tf.Tensor, signs: tf.Tensor
) -> tf.Tensor:
    """Linf: push one window to the edge of the ball."""
    return ball.project(
        images, best + _window(_offsets(best.shape, sides, draws), sides, 2 * ball.epsilon * signs)
    )


def _tiles(ball: Ball, images: np.ndarray, random: np.random.Generator) -> np.ndarray:
    """The start in L2 and L1: a grid of patterns with random signs."""
    count, height, width, channels = images.shape
    side = max(min(height, width) // 5, 1)
    down, across = height // side, width // side
    offsets = tf.range(side, dtype=tf.float32)[None]
    tile = pattern(ball, [offsets, offsets], [tf.constant(side, tf.float32)] * 2)[0].numpy()
    tiles = np.where(
        random.random((count, down, 1, across, 1, 1)) < 0.5, *(t[:, None, :, None] for t in (tile, tile.T))
    )
    tiles = tiles * random.choice(_SIGNS, (count, down, 1, across, 1, channels))
    spare = [(extra // 2, extra - extra // 2) for extra in (height % side, width % side)]
    perturbation = np.pad(
        tiles.reshape(count, down * side, across * side, channels), [(0, 0), *spare, (0, 0)]
    )
    return _onto_ball(ball, images, tf.constant(perturbation)).numpy()


def _move_mass(
    ball: Ball, images: tf.Tensor, best: tf.Tensor, sides: Pair, draws: tf.Tensor, signs: tf.Tensor
) -> tf.Tensor:
    """L2 and L1: clear one window, and put the norm that this frees, and any unused, into another."""
    power, channels = 2 if isinstance(ball, L2) else 1, best.shape[3]
    offsets = _offsets(best.shape, sides, draws)
    window = _window(offsets, sides, tf.ones_like(signs))
    both = tf.maximum(window, _window(_offsets(best.shape, sides, draws[:, 2:]), sides, tf.ones_like(signs)))

    def mass(values: tf.Tensor) -> tf.Tensor:
        return tf.reduce_sum(tf.square(values) if power == 2 else tf.abs(values), axis=(1, 2), keepdims=True)

    def with_mass(values: tf.Tensor, wanted: float | tf.Tensor) -> tf.Tensor:
        return values * (wanted / tf.maximum(mass(values), 1e-24)) ** (1 / power)

    upright = pattern(ball, offsets, sides)
    sideways = tf.transpose(pattern(ball, offsets[::-1], sides[::-1]), (0, 2, 1))
    shape = select(draws[:, 4] < 0.5, upright, sideways)[..., None] * signs[:, None, None, :]
    perturbation = best - images
    slack = broadcastable(tf.nn.relu(ball.epsilon**power - ball.norm(perturbation) ** power), best)
    # In L1 the patch is made too heavy, so that the projection leaves only its peaks. The reference's factor
    # is the number of channels, which loses that effect in grey images.
    excess = 1 if power == 2 else max(channels, 3)
    budget = excess * (slack / channels + mass(perturbation * both))
    patch = with_mass(shape + with_mass(perturbation * window, 1.0), budget)
    return _onto_ball(ball, images, perturbation * (1 - both) + patch)


def _onto_ball(ball: Ball, images: tf.Tensor, perturbation: tf.Tensor) -> tf.Tensor:
    if isinstance(ball, L2):
        return clip(images + ball.epsilon * ball.unit(perturbation))
    return ball.project(images, images + perturbation)


def pattern(ball: Ball, offsets: Pair, sides: Pair) -> tf.Tensor:
    """`(batch, rows, columns)`: a bump above a dip, of length 1, in the window that `offsets` describe."""
    (down, across), (height, width) = offsets, sides
    radius, power = tf.floor(tf.maximum(height, width) / 2), 2 if isinstance(ball, L2) else 4
    rings = tf.range(max(down.shape[1], across.shape[1]), dtype=tf.float32)
    heights = tf.cumsum(tf.where(rings <= radius, (rings + 1) ** -power, 0.0), reverse=True)

    def profile(offset: tf.Tensor, length: tf.Tensor) -> tf.Tensor:
        distance = tf.minimum(tf.abs(offset - tf.floor(length / 2)), radius)
        return tf.gather(heights, tf.cast(distance, tf.int32)) * _within(offset, length)

    def bump(offset: tf.Tensor, length: tf.Tensor) -> tf.Tensor:
        # Height falls with the larger of two distances, so it is the smaller of two profiles.
        values = tf.minimum(profile(offset, length)[:, :, None], profile(across, width)[:, None, :])
        return values * broadcastable(tf.math.reciprocal_no_nan(ball.norm(values)), values)

    middle = tf.floor(height / 2)
    both = bump(down, middle) - bump(down - middle, height - middle)
    return both * broadcastable(1 / ball.norm(both), both)
