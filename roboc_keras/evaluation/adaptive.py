"""The default suite: rounds of growing effort, each on the examples that it has a chance of breaking.

AutoAttack spends almost all of its time on examples whose margins never come near 0. Here only the first,
short attacks take every example. Each later one starts with the examples nearest to a break, and goes on for
as long as it keeps finding something (see `allotment`). With useful gradients that ends soon. Where gradients
are masked it goes far, and the last round, which may be repeated, is the whole of AutoAttack.
"""

import dataclasses
from collections.abc import Sequence
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from roboc_keras.attacks import APGD, FAB, PGD, SLIDE, Attack, Square
from roboc_keras.balls import Ball
from roboc_keras.evaluation.allotment import TRIAL_PASSES, Allotment
from roboc_keras.evaluation.autoattack import standard
from roboc_keras.evaluation.scoreboard import Scoreboard, margins_of
from roboc_keras.evaluation.stages import LATE
from roboc_keras.forward import precision


class Move(NamedTuple):
    """One attack of a round. With `carry_on`, it starts from each example's worst image so far."""

    attack: Attack
    carry_on: bool = False


_ROUNDING_SHARE = 0.05
"""bfloat16 is used if it moves no margin by more than this share of what an attack typically gains."""
_REPEAT_SHARE = 0.1
"""The last round runs again, from new random starts, while it breaks this share of the unbroken examples.

Breaks that come so late are largely luck, so a single run leaves many examples that the next would break.
Proved examples count as unbroken: one break among the few that proofs leave is no sign of that.
"""


def default(board: Scoreboard) -> None:
    if board.model.gradients != "none":
        (_against_randomness if board.model.random else _rounds)(board)
    # Another model's gradients do not show which examples are near a break, so none is left out here.
    if board.model.gradients != "own" and board.ball.epsilon:
        board.progress.expect(len(board.open) * Square(board.ball).passes)
        board.attack(Square(board.ball))


def _rounds(board: Scoreboard) -> None:
    ball = board.ball
    first, opening, later = APGD(ball, steps=10), _opening(ball), _later_rounds(ball)
    allotment = Allotment(board)

    def expect(moves: list[Move], next_round: Sequence[Move] = (), for_all: int = 0) -> None:
        planned = sum(move.attack.passes * len(allotment.first(*move)) for move in moves)
        planned += sum(
            move.attack.passes * len(allotment.first_in_a_later_round(*move)) for move in next_round
        )
        board.progress.expect(planned + for_all * len(board.open))

    # No margin has moved yet, so the allotment would take every example to need every attack.
    trials = TRIAL_PASSES * len(later[0])
    expect([], for_all=first.passes + sum(move.attack.passes for move in opening) + trials)
    board.attack(first)
    in_bfloat16 = _bfloat16_suits(board)
    for number, (attack, carry_on) in enumerate(opening):
        expect(later[0], for_all=sum(move.attack.passes for move in opening[number:]))
        if in_bfloat16 and not carry_on and isinstance(attack, APGD | Square):
            attack = dataclasses.replace(attack, precision="bfloat16")
        allotment.attack_all(attack, carry_on)
    if not ball.epsilon:
        return

    def play(moves: list[Move], next_round: Sequence[Move] = ()) -> float:
        """Returns the share of the unbroken examples that the round broke."""
        before = board.unbroken.sum()
        for number, move in enumerate(moves):
            expect(moves[number:], next_round)
            allotment.attack_nearest(*move)
        allotment.end_round()
        return (before - board.unbroken.sum()) / max(before, 1)

    for moves, next_round in pairwise(later):
        play(moves, next_round)
        board.finish_proofs(up_to=LATE)
    while play(later[-1]) >= _REPEAT_SHARE:
        pass


def _opening(ball: Ball) -> list[Move]:
    """What every example gets that has withstood the first steps. It ranks them for the rest."""
    attacks: list[Attack] = [APGD(ball, 10, "margin", targets=3)]
    if ball.name == "l1":
        # APGD spends most of its steps in larger balls, and never narrows to a single pixel, as SLIDE can.
        attacks = [APGD(ball, 30, "margin", targets=3), SLIDE(ball, 10, loss="margin", early_stop=True)]
    if ball.name != "linf":  # FAB leaves the ball and comes back, which seldom pays in Linf.
        attacks.append(FAB(ball, steps=10, targets=3))
    return [*map(Move, attacks), Move(Square(ball, 50)), _ascent(ball, 10)]


def _later_rounds(ball: Ball) -> list[list[Move]]:
    """The second round tries every kind of attack. The others keep the kinds that are still finding."""

    def carried_square(queries: int) -> Move:
        return Move(Square(ball, queries, first_query=queries + 150), carry_on=True)

    def refinement(steps: int, queries: int) -> list[Move]:
        """Square can leave a region where the gradient is zero, and gradient steps go on from there."""
        return [_ascent(ball, steps), carried_square(queries), _ascent(ball, steps)]

    second = [APGD(ball, 40), APGD(ball, 20, "margin", targets=9), FAB(ball, 20, 3), Square(ball, 250)]
    third = [APGD(ball, 100), APGD(ball, 50, "margin", targets=5), FAB(ball, 50, 9), Square(ball, 1000)]
    return [
        [carried_square(60), _ascent(ball, 10), *map(Move, second), *refinement(25, 250)],
        [*map(Move, third), *refinement(50, 1000)],
        [*map(Move, standard(ball)), *refinement(50, 1000)],
    ]


def _ascent(ball: Ball, steps: int) -> Move:
    if ball.name == "l2":  # APGD rescales and then clips, which wastes budget. PGD projects exactly.
        return Move(PGD(ball, 2 * steps, 2.5 * ball.epsilon / steps, loss="margin", early_stop=True), True)
    return Move(APGD(ball, steps, step_size=ball.epsilon / 2), True)


def _bfloat16_suits(board: Scoreboard) -> bool:
    """Whether it is faster here, and close enough to float32 on this model, at the worst images so far."""
    sample = board.open[: board.model.batch_size]
    if len(sample) < board.model.batch_size or not precision.bfloat16_is_faster():
        return False
    logits = board.model.compiled.logits(board.adversarial[sample], "bfloat16")
    margins = board.margins[sample]
    error = np.abs(margins_of(logits, board.labels[sample]) - margins).max()
    # No error at all means that the model has no layer whose type we can choose.
    return bool(0 < error <= _ROUNDING_SHARE * np.median(margins - board.clean_margins[sample]))


def _against_randomness(board: Scoreboard) -> None:
    """PGD runs to its end on every example: at the boundary, a random classifier is right half the time."""
    everything, ball = board.unproved, board.ball
    first, square, last = PGD(ball, steps=40), Square(ball, queries=1000), PGD(ball, steps=40, loss="margin")
    board.progress.expect(len(everything) * (first.passes + square.passes + last.passes))
    board.attack(first, everything)
    board.attack(square)
    board.attack(last, everything, carry_on=True)
