"""AutoAttack's `standard` version (Croce and Hein, 2020; for L1, Croce and Hein, 2021)."""

from roboc_keras.attacks import APGD, FAB, Attack, Square
from roboc_keras.balls import Ball
from roboc_keras.evaluation.scoreboard import Scoreboard


def autoattack(board: Scoreboard) -> None:
    attacks = list(filter(board.model.allows, standard(board.ball)))
    for number, attack in enumerate(attacks):
        board.progress.expect(len(board.open) * sum(later.passes for later in attacks[number:]))
        board.attack(attack)


def standard(ball: Ball) -> tuple[Attack, ...]:
    restarts, targets = (5, 5) if ball.name == "l1" else (1, 9)
    return APGD(ball, restarts=restarts), APGD(ball, loss="dlr", targets=targets), FAB(ball), Square(ball)
