"""The default suite: rounds of growing effort, each on the examples that seem to be in reach.

AutoAttack spends almost all of its time on examples that never come near to falling. Here a round measures
how far its attacks could still raise a margin, and the next, costlier round takes only the examples whose
margins lie that close to 0. On an honest classifier they are few. Where gradients are masked, margins jump,
everything is in reach, and the last round is the whole of AutoAttack.
"""

import math
from typing import NamedTuple

import numpy as np

from roboc_keras.attacks import APGD, FAB, PGD, Attack, Square
from roboc_keras.evaluation.autoattack import standard
from roboc_keras.evaluation.search import Search


class Effort(NamedTuple):
    """One round. It attacks at least `share` of all examples, the nearest first, if that many are open."""

    share: float
    steps: int
    targets: int
    target_steps: int
    queries: int


ROUNDS = (
    Effort(share=1.0, steps=20, targets=3, target_steps=10, queries=60),
    Effort(share=0.2, steps=50, targets=9, target_steps=20, queries=250),
    Effort(share=0.05, steps=100, targets=5, target_steps=50, queries=1000),
)
REACH = 2.0
"""A round is taken to raise a margin by at most this many times what the one before it did."""
WORTHWHILE = 0.001
"""A round that lowers the accuracy by no more than this has stopped finding breaks."""


def default(search: Search) -> None:
    if search.subject.random:
        return _through_noise(search)
    search.run(APGD(search.ball, steps=10))
    in_reach, finding, fall = search.open, True, 0.0
    for effort in ROUNDS:
        pool = _topped_up(search, in_reach, effort.share if finding else 0)
        before, standing = search.margins[pool], search.standing.mean()
        _round(search, pool, effort)
        in_reach = _in_reach(search, pool, before)
        # Among few examples, one round without a break proves little if the one before found many.
        fall = max(standing - search.standing.mean(), fall / 20)
        finding = fall > WORTHWHILE + 1e-9
        if not search.open.size or not search.ball.epsilon:
            return
    pool = in_reach if finding else np.intersect1d(in_reach, _unmoved(search))
    if pool.size:
        for attack in standard(search.ball):
            search.run(attack, search.still_standing(pool))
        _refine(search, pool, ROUNDS[-1])


def _round(search: Search, pool: np.ndarray, effort: Effort) -> None:
    ball = search.ball
    attacks: list[Attack] = [
        APGD(ball, effort.steps),
        APGD(ball, effort.target_steps, "margin", effort.targets),
    ]
    # FAB leaves the ball and comes back. That often pays in L1 and L2, and in Linf is worth one try.
    if ball.name != "linf":
        attacks.append(FAB(ball, effort.steps, effort.targets))
    elif effort is ROUNDS[1]:
        attacks.append(FAB(ball, steps=20, targets=3))
    for attack in (*attacks, Square(ball, effort.queries)):
        search.run(attack, search.still_standing(pool))
    _refine(search, pool, effort)


def _refine(search: Search, pool: np.ndarray, effort: Effort) -> None:
    """Alternate from the worst point so far: Square crosses flat ground, and gradients climb from there."""
    ball = search.ball
    climb: Attack = APGD(ball, effort.steps // 2, step_size=ball.epsilon / 2)
    if ball.name == "l2":  # APGD rescales and then clips, which wastes budget. PGD projects exactly.
        climb = PGD(ball, effort.steps, 5 * ball.epsilon / effort.steps, loss="margin", early_stop=True)
    for attack in (climb, Square(ball, effort.queries, first_query=effort.queries + 150), climb):
        if (standing := search.still_standing(pool)).size:
            search.run(attack, standing, carry_on=True)


def _in_reach(search: Search, pool: np.ndarray, before: np.ndarray) -> np.ndarray:
    """The open examples that a longer search might break, judging by the gains of `pool` since `before`."""
    gains = np.zeros_like(search.margins)
    gains[pool] = np.minimum(search.margins[pool], 0) - before
    high = np.quantile(gains[pool], 0.99, method="higher") if pool.size else 0
    near = np.flatnonzero(search.margins + REACH * np.maximum(gains, high) >= 0)
    return np.intersect1d(search.open, np.union1d(near, _unmoved(search)))


def _unmoved(search: Search) -> np.ndarray:
    """Examples on flat ground: their margins say nothing of how near a cliff is."""
    return np.flatnonzero(search.margins - search.clean_margins <= 1e-5 * np.abs(search.clean_margins))


def _topped_up(search: Search, pool: np.ndarray, share: float) -> np.ndarray:
    indices = search.open
    nearest = indices[np.argsort(-search.margins[indices], kind="stable")]
    return np.union1d(pool, nearest[: math.ceil(share * len(search.labels))])


def _through_noise(search: Search) -> None:
    """PGD runs to its end on every example: at the boundary, a random classifier is right half the time."""
    everything = search.uncertified
    search.run(PGD(search.ball, steps=40), everything)
    search.run(Square(search.ball, queries=1000))
    search.run(PGD(search.ball, steps=40, loss="margin"), everything, carry_on=True)
