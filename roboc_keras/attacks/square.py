"""Square Attack: a random search that needs no gradients (Andriushchenko et al., 2020).

The L1 version is that of Croce and Hein (2021).
"""

import dataclasses
import functools
from typing import ClassVar

import numpy as np
import tensorflow as tf

from roboc_keras.attacks import losses
from roboc_keras.attacks.base import Attack, stateless_seed
from roboc_keras.attacks.compiled import CompiledClassifier, LogitsOf, Rows
from roboc_keras.attacks.search import search, select
from roboc_keras.attacks.survivors import on_survivors
from roboc_keras.balls import L2, Ball, Linf
from roboc_keras.per_example import clip, wide

# The windows' area starts at 80% of the image and halves after each of these queries.
_HALVINGS = (10, 50, 200, 500, 1000, 2000, 4000, 6000, 8000)
_FULL_SCHEDULE = 10_000
# A query draws the corners of two windows, whether to transpose, and then one sign per channel.
_PLACEMENT_DRAWS = 5
_SIGNS = np.array([-1, 1], np.float32)


@dataclasses.dataclass(frozen=True)
class Square(Attack):
    """Change one square window per query, and keep the change if it raises the margin.

    The windows shrink as AutoAttack's do. `rescaled` fits their whole schedule into this budget, and
    `first_query` enters it part-way, to carry on from a `start`. Unlike the reference, each example has its
    own windows, and they reach the last row and column.
    Returns the first misclassified point, or else the best one.
    """

    queries: int = 5000
    restarts: int = 1
    rescaled: bool = False
    first_query: int = 0
    resumes: ClassVar[bool] = True
    needs_gradients: ClassVar[bool] = False

    def __post_init__(self) -> None:
        super().__post_init__()
        self._require_counts("queries", "restarts")
        self._require_counts("first_query", least=0)

    @property
    def name(self) -> str:
        return "square"

    @property
    def budget(self) -> str:
        return f"{self.queries} queries"

    def _search(self, victim: CompiledClassifier, rows: Rows, random: np.random.Generator) -> np.ndarray:
        return on_survivors(
            victim, rows, functools.partial(self._run, victim, random), restarts=self.restarts
        )

    def _run(self, victim: CompiledClassifier, random: np.random.Generator, rows: Rows) -> np.ndarray:
        images = rows["images"]
        start = rows.get("candidate")
        if start is None:
            start = (_stripes if isinstance(self.ball, Linf) else _tiles)(self.ball, images, random)
        rows |= {
            "candidate": start,
            "best": start,
            "best_margin": np.full(len(images), -np.inf, np.float32),
            "phases": random.random((len(images), _PLACEMENT_DRAWS + images.shape[3]), np.float32),
        }
        pace = _FULL_SCHEDULE / (self.first_query + self.queries) if self.rescaled else 1.0
        schedule = {"first_query": self.first_query, "pace": pace, "seed": stateless_seed(random)[0]}
        return search(victim, _step, rows, self.queries + 1, ball=self.ball, **schedule)


def _step(
    logits_of: LogitsOf,
    rows: Rows,
    index: tf.Tensor,
    ball: Ball,
    first_query: tf.Tensor,
    pace: tf.Tensor,
    seed: tf.Tensor,
) -> Rows:
    logits = logits_of(rows["candidate"])
    margin, fooled = losses.margin(logits, rows["labels"]), losses.fooled(logits, rows["labels"])
    better = (margin > rows["best_margin"]) | fooled
    best = select(better, rows["candidate"], rows["best"])

    # One draw per query, shifted by each example's own phase: uniform for each, whatever batch it is in.
    draws = (rows["phases"] + tf.random.stateless_uniform(rows["phases"].shape[1:], [seed, index])) % 1.0
    side = window_side(pace * tf.cast(first_query + index, tf.float32), best.shape, ball)
    signs = tf.where(draws[:, _PLACEMENT_DRAWS:] < 0.5, -1.0, 1.0)
    propose = _paint if isinstance(ball, Linf) else _move_mass
    return {
        "candidate": propose(ball, rows["images"], best, side, draws, signs),
        "best": best,
        "best_margin": tf.where(better, margin, rows["best_margin"]),
        "done": fooled,
    }


def window_side(query: tf.Tensor, shape: tf.TensorShape, ball: Ball) -> tf.Tensor:
    """The side of the windows at this query, as a float."""
    sides = np.round(np.sqrt(0.8 * shape[1] * shape[2] / 2.0 ** np.arange(len(_HALVINGS) + 1))).astype(int)
    sides = np.maximum(sides, 1) if isinstance(ball, Linf) else np.maximum(sides, 3) | 1
    stage = tf.reduce_sum(tf.cast(tf.constant(_HALVINGS, tf.float32) < query, tf.int32))
    return tf.gather(np.minimum(sides, min(shape[1:3])).astype(np.float32), stage)


def _offsets(shape: tf.TensorShape, side: tf.Tensor, draws: tf.Tensor) -> list[tf.Tensor]:
    """Each row's and each column's distance from the corner of a window placed by two `draws`."""
    return [
        tf.range(size, dtype=tf.float32) - tf.floor(draws[:, axis : axis + 1] * (size + 1 - side))
        for axis, size in enumerate(shape[1:3])
    ]


def _within(offsets: tf.Tensor, side: tf.Tensor) -> tf.Tensor:
    return tf.cast((offsets >= 0) & (offsets < side), tf.float32)


def _window(offsets: list[tf.Tensor], side: tf.Tensor, values: tf.Tensor) -> tf.Tensor:
    """Images that hold `values`, `(batch, channels)`, inside the window and zero elsewhere."""
    down, across = (_within(offset, side) for offset in offsets)
    height, width, channels = down.shape[1], across.shape[1], values.shape[1]
    line = tf.reshape(across[:, :, None] * values[:, None, :], (-1, 1, width * channels))
    return tf.reshape(down[:, :, None] * line, (-1, height, width, channels))


def _stripes(ball: Ball, images: np.ndarray, random: np.random.Generator) -> np.ndarray:
    signs = random.choice(_SIGNS, (len(images), 1, *images.shape[2:]))
    return np.clip(images + np.float32(ball.epsilon) * signs, 0, 1)


def _paint(
    ball: Ball, images: tf.Tensor, best: tf.Tensor, side: tf.Tensor, draws: tf.Tensor, signs: tf.Tensor
) -> tf.Tensor:
    """Linf: push one window to the edge of the ball."""
    return ball.project(
        images, best + _window(_offsets(best.shape, side, draws), side, 2 * ball.epsilon * signs)
    )


def _tiles(ball: Ball, images: np.ndarray, random: np.random.Generator) -> np.ndarray:
    count, height, width, channels = images.shape
    side = max(min(height, width) // 5, 1)
    down, across = height // side, width // side
    offsets = tf.range(side, dtype=tf.float32)[None]
    tile = pattern(ball, [offsets, offsets], tf.constant(side, tf.float32))[0].numpy()
    tiles = np.where(
        random.random((count, down, 1, across, 1, 1)) < 0.5, *(t[:, None, :, None] for t in (tile, tile.T))
    )
    tiles = tiles * random.choice(_SIGNS, (count, down, 1, across, 1, channels))
    spare = [(extra // 2, extra - extra // 2) for extra in (height % side, width % side)]
    perturbation = np.pad(
        tiles.reshape(count, down * side, across * side, channels), [(0, 0), *spare, (0, 0)]
    )
    return _spend(ball, images, tf.constant(perturbation)).numpy()


def _move_mass(
    ball: Ball, images: tf.Tensor, best: tf.Tensor, side: tf.Tensor, draws: tf.Tensor, signs: tf.Tensor
) -> tf.Tensor:
    """L2 and L1: empty one window, and spend what that frees, and any slack, on a pattern in another."""
    power, channels = 2 if isinstance(ball, L2) else 1, best.shape[3]
    offsets = _offsets(best.shape, side, draws)
    filled = _window(offsets, side, tf.ones_like(signs))
    both = tf.maximum(filled, _window(_offsets(best.shape, side, draws[:, 2:]), side, tf.ones_like(signs)))

    def mass(values: tf.Tensor) -> tf.Tensor:
        return tf.reduce_sum(tf.square(values) if power == 2 else tf.abs(values), axis=(1, 2), keepdims=True)

    def with_mass(values: tf.Tensor, wanted: float | tf.Tensor) -> tf.Tensor:
        return values * (wanted / tf.maximum(mass(values), 1e-24)) ** (1 / power)

    upright = pattern(ball, offsets, side)
    sideways = tf.transpose(pattern(ball, offsets[::-1], side), (0, 2, 1))
    shape = select(draws[:, 4] < 0.5, upright, sideways)[..., None] * signs[:, None, None, :]
    perturbation = best - images
    slack = wide(tf.nn.relu(ball.epsilon**power - ball.norm(perturbation) ** power), best)
    budget = (slack / channels + mass(perturbation * both)) * (1 if power == 2 else channels)
    patch = with_mass(shape + with_mass(perturbation * filled, 1.0), budget)
    return _spend(ball, images, perturbation * (1 - both) + patch)


def _spend(ball: Ball, images: tf.Tensor, perturbation: tf.Tensor) -> tf.Tensor:
    if isinstance(ball, L2):
        return clip(images + ball.epsilon * ball.unit(perturbation))
    return ball.project(images, images + perturbation)


def pattern(ball: Ball, offsets: list[tf.Tensor], side: tf.Tensor) -> tf.Tensor:
    """`(batch, rows, columns)`: a bump above a dip, of length 1, in the window that `offsets` describe."""
    down, across = offsets
    middle, power = tf.floor(side / 2), 2 if isinstance(ball, L2) else 4
    rings = tf.range(max(down.shape[1], across.shape[1]), dtype=tf.float32)
    heights = tf.cumsum(tf.where(rings <= middle, (rings + 1) ** -power, 0.0), reverse=True)

    def profile(offset: tf.Tensor, length: tf.Tensor) -> tf.Tensor:
        distance = tf.minimum(tf.abs(offset - tf.floor(length / 2)), middle)
        return tf.gather(heights, tf.cast(distance, tf.int32)) * _within(offset, length)

    def bump(offset: tf.Tensor, length: tf.Tensor) -> tf.Tensor:
        # Height falls with the larger of two distances, so it is the smaller of two profiles.
        values = tf.minimum(profile(offset, length)[:, :, None], profile(across, side)[:, None, :])
        return values * wide(tf.math.reciprocal_no_nan(ball.norm(values)), values)

    both = bump(down, middle) - bump(down - middle, side - middle)
    return both * wide(1 / ball.norm(both), both)
