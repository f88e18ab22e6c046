"""AutoAttack's `standard` version (Croce and Hein, 2020; for L1, Croce and Hein, 2021)."""

from roboc_keras.attacks import APGD, FAB, Attack, Square
from roboc_keras.balls import Ball
from roboc_keras.evaluation.scoreboard import Scoreboard


def autoattack(board: Scoreboard) -> None:
    for attack in standard(board.ball):
        if board.model.allows(attack):
            board.attack(attack)


def standard(ball: Ball) -> tuple[Attack, ...]:
    restarts, targets = (5, 5) if ball.name == "l1" else (1, 9)
    return APGD(ball, restarts=restarts), APGD(ball, loss="dlr", targets=targets), FAB(ball), Square(ball)
