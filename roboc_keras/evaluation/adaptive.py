"""The default suite: rounds of growing effort, each on the examples that it has a chance of breaking.

AutoAttack spends almost all of its time on examples whose margins never come near 0. Here a round measures
how far its attacks could still raise a margin, and the next, costlier round takes only the examples that are
"in reach": those whose margins lie that close to 0. With useful gradients they are few. Where gradients are
masked, margins jump, every example is in reach, and the last round is the whole of AutoAttack.
"""

import math
from typing import NamedTuple

import numpy as np

from roboc_keras.attacks import APGD, FAB, PGD, Attack, Square
from roboc_keras.evaluation.autoattack import standard
from roboc_keras.evaluation.scoreboard import Scoreboard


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
MEMORY = 20
"""A round is credited with at least what the one before it found, divided by this.

Among few examples, one round without a break proves little if the one before found many.
"""


def default(board: Scoreboard) -> None:
    if board.model.gradients != "none":
        (_against_randomness if board.model.random else _rounds)(board)
    # Another model's gradients do not show which examples are in reach, so none is left out here.
    if board.model.gradients != "own" and board.ball.epsilon:
        board.attack(Square(board.ball))


def _rounds(board: Scoreboard) -> None:
    board.attack(APGD(board.ball, steps=10))
    in_reach, finding, accuracy_drop = board.open, True, 0.0
    for effort in ROUNDS:
        pool = _topped_up(board, in_reach, effort.share if finding else 0)
        margins_before, accuracy_before = board.margins[pool], board.unbroken.mean()
        _round(board, pool, effort)
        in_reach = _in_reach(board, pool, margins_before)
        accuracy_drop = max(accuracy_before - board.unbroken.mean(), accuracy_drop / MEMORY)
        finding = accuracy_drop > WORTHWHILE + 1e-9
        if not board.open.size or not board.ball.epsilon:
            return
    pool = in_reach if finding else np.intersect1d(in_reach, _unmoved(board))
    if pool.size:
        for attack in standard(board.ball):
            board.attack(attack, board.open_among(pool))
        _refine(board, pool, ROUNDS[-1])


def _round(board: Scoreboard, pool: np.ndarray, effort: Effort) -> None:
    ball = board.ball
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
        board.attack(attack, board.open_among(pool))
    _refine(board, pool, effort)


def _refine(board: Scoreboard, pool: np.ndarray, effort: Effort) -> None:
    """Alternate gradient steps and Square, from the worst image so far.

    Square can leave a region where the gradient is zero, and gradient steps can then go on from there.
    """
    ball = board.ball
    ascent: Attack = APGD(ball, effort.steps // 2, step_size=ball.epsilon / 2)
    if ball.name == "l2":  # APGD rescales and then clips, which wastes budget. PGD projects exactly.
        ascent = PGD(ball, effort.steps, 5 * ball.epsilon / effort.steps, loss="margin", early_stop=True)
    for attack in (ascent, Square(ball, effort.queries, first_query=effort.queries + 150), ascent):
        if (still_open := board.open_among(pool)).size:
            board.attack(attack, still_open, carry_on=True)


def _in_reach(board: Scoreboard, pool: np.ndarray, before: np.ndarray) -> np.ndarray:
    """The open examples that a longer search might break, judging by the gains of `pool` since `before`."""
    gains = np.zeros_like(board.margins)
    gains[pool] = np.minimum(board.margins[pool], 0) - before
    large_gain = np.quantile(gains[pool], 0.99, method="higher") if pool.size else 0
    near = np.flatnonzero(board.margins + REACH * np.maximum(gains, large_gain) >= 0)
    return np.intersect1d(board.open, np.union1d(near, _unmoved(board)))


def _unmoved(board: Scoreboard) -> np.ndarray:
    """Examples whose margins no attack has changed. Those margins do not tell how near a break is."""
    return np.flatnonzero(board.margins - board.clean_margins <= 1e-5 * np.abs(board.clean_margins))


def _topped_up(board: Scoreboard, pool: np.ndarray, share: float) -> np.ndarray:
    """`pool`, and the open examples with the highest margins, up to `share` of all examples."""
    indices = board.open
    nearest = indices[np.argsort(-board.margins[indices], kind="stable")]
    return np.union1d(pool, nearest[: math.ceil(share * len(board.labels))])


def _against_randomness(board: Scoreboard) -> None:
    """PGD runs to its end on every example: at the boundary, a random classifier is right half the time."""
    everything = board.unproved
    board.attack(PGD(board.ball, steps=40), everything)
    board.attack(Square(board.ball, queries=1000))
    board.attack(PGD(board.ball, steps=40, loss="margin"), everything, carry_on=True)
