"""For each example, the largest ε that is proved and the smallest that is broken."""

import dataclasses
from typing import Any, NamedTuple

import numpy as np

from roboc_keras.attacks import Attack
from roboc_keras.attacks.examples import Examples
from roboc_keras.data import as_pixels
from roboc_keras.evaluation import nearest
from roboc_keras.evaluation.journal import Entry
from roboc_keras.evaluation.model_under_test import ModelUnderTest
from roboc_keras.evaluation.proved_radii import proved_radii
from roboc_keras.evaluation.scoreboard import Scoreboard
from roboc_keras.files import digest

NAME = "radii"
_MASKING_SHARE = 0.01
"""If gradient-free attacks broke this share of the examples, gradients would miss the nearest breaks."""


class Radii(NamedTuple):
    """As `proved_radii` and `broken_radii` of a report."""

    proved: np.ndarray
    broken: np.ndarray


def require_fixed(model: ModelUnderTest) -> None:
    if model.random:
        raise ValueError("A random classifier has no radii, since an image has no one class. Leave them out.")


def passes(model: ModelUnderTest, with_square: bool = False) -> int:
    """About how many the search spends on one example."""
    descents = 0 if model.gradients == "none" else 2 * sum(descent.steps for descent in nearest.DESCENTS)
    return 2 * nearest.HALVINGS + descents + nearest.QUERIES * (with_square or model.gradients != "own")


def measure(board: Scoreboard, proved_below: np.ndarray) -> Radii:
    """Call this after the board's last stage. A break that lies in the board's ball counts on the board too.

    `proved_below` holds the radius at which each example was proved in a smaller ball, or 0.
    """
    model, ball, journal = board.model, board.ball, board.options.journal
    started, correct = journal.clock(), np.flatnonzero(board.clean_predictions == board.labels)
    without_gradients = sum(stage.broken for attack, stage in board.attacks if not attack.needs_gradients)
    with_square = model.gradients != "own" or without_gradients >= max(3, _MASKING_SHARE * len(board.labels))
    proved, broken = np.where(board.proved, ball.epsilon, proved_below), np.zeros(len(board.labels))
    newly_broken: dict[int, np.ndarray] = {}
    with board.progress.stage(NAME, len(correct), passes(model, with_square)) as advance:
        for rows in board.chunks(correct):
            search, proved[rows] = _of_chunk(board, rows, proved[rows], with_square)
            inside = ball.contains(as_pixels(board.images[rows]), search.found).numpy()
            inside &= np.isfinite(search.distances)
            # Rounding can put an image of the ball a hair beyond ε.
            broken[rows] = np.minimum(np.float64(search.distances), np.where(inside, ball.epsilon, np.inf))
            inside &= board.unbroken[rows]
            newly_broken.update(zip(rows[inside], search.found[inside], strict=True))
            advance(len(rows))
    found = {as_pixels(board.images[row]).tobytes(): image for row, image in newly_broken.items()}
    replay = _Found(ball, found, digest(*found.values()), model.gradients != "none")
    board.attack(replay, np.array(list(newly_broken), int))
    board.results[-1] = dataclasses.replace(
        board.results[-1], attacked=len(correct), seconds=journal.clock() - started
    )
    return Radii(proved, broken)


def _of_chunk(
    board: Scoreboard, rows: np.ndarray, proved: np.ndarray, with_square: bool
) -> tuple[nearest.Search, np.ndarray]:
    model, ball = board.model, board.ball
    images, labels = as_pixels(board.images[rows]), board.labels[rows]
    search = nearest.Search(model, images, labels, ball)
    search.offer(board.adversarial[rows])

    def compute() -> Entry:
        random = np.random.default_rng([board.options.seed, rows[0]])
        search.offer(_images_of_other_classes(board, labels))
        search.bisect()
        if model.gradients != "none":
            search.descend(random)
        if with_square:
            search.square(random)
        search.bisect(nearest_share=0.75)
        radii = proved
        if not board.no_certificate:
            whole_range = float(ball.norm(np.ones_like(images[:1]))[0])
            # The evaluation has tried these proofs at ε.
            ceilings = np.minimum(search.distances, np.where(board.proved[rows], whole_range, ball.epsilon))
            radii = proved_radii(model, images, labels, ball, proved, ceilings)
        return Entry(radii, search.found, np.empty(0))

    if board.identity is None:
        return search, compute().proved
    inputs = (
        NAME,
        board.identity,
        board.options.seed,
        with_square,
        ball,
        images,
        labels,
        search.distances,
        proved,
    )
    # The saved images need no check here, since `offer` has the model judge each one again.
    entry = board.options.journal.recall(inputs, compute, still_holds=lambda _: True)
    search.offer(entry.images)
    return search, entry.proved


def _images_of_other_classes(board: Scoreboard, labels: np.ndarray) -> np.ndarray:
    """For each label, an image that the model gives another class: a break, however far away."""
    first = board.clean_predictions[0]
    different = int(np.argmax(board.clean_predictions != first))
    return as_pixels(board.images[np.where(labels == first, different, 0)])


@dataclasses.dataclass(frozen=True)
class _Found(Attack):
    """Hands the board breaks that are known already. `images` maps each clean image's bytes to one."""

    images: dict[bytes, np.ndarray] = dataclasses.field(repr=False, compare=False)
    images_digest: str
    followed_gradients: bool
    name = NAME
    budget = "1 search"

    @property
    def needs_gradients(self) -> bool:  # type: ignore[override]
        return self.followed_gradients

    def perturb(self, classifier: Any, examples: Examples, random: np.random.Generator) -> np.ndarray:
        return np.stack([self.images[image.tobytes()] for image in examples.images])
