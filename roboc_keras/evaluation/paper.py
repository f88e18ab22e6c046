"""The columns of the paper's tables (Xu, Li and Yang, 2021), each scored as the paper scores it."""

from collections.abc import Callable, Iterator

from roboc_keras.attacks import FGSM, PGD, SLIDE, Attack, CarliniWagner, DeepFool, DensePGD
from roboc_keras.balls import Ball, named
from roboc_keras.evaluation.adaptive import default
from roboc_keras.evaluation.autoattack import autoattack
from roboc_keras.evaluation.results import Column
from roboc_keras.evaluation.scoreboard import Scoreboard
from roboc_keras.threats import BUDGETS, default_epsilon, is_mnist_shaped

LOSS = "plain_ce"


def columns(board: Scoreboard, board_for: Callable[[Ball], Scoreboard]) -> tuple[Column, ...]:
    """Table 5's columns for 28×28 grey images, and else those of Tables 2 to 4; then each norm's worst case.

    `board` is for the user's ball, which replaces the paper's of that norm.
    """
    shape = board.images.shape[1:]
    grey = is_mnist_shaped(shape)
    found: list[Column] = []
    for norm in BUDGETS:
        ball = named(norm, default_epsilon(norm, shape))
        found += _columns_of(board if norm == board.ball.name else board_for(ball), grey)
    return tuple(sorted(found, key=lambda column: column.name == "worst case"))


def _columns_of(board: Scoreboard, grey: bool) -> Iterator[Column]:
    def column(name: str, accuracy: float) -> Column:
        return Column(name, board.ball.name, board.ball.epsilon, float(accuracy))

    # AutoAttack goes first, so that no other attack helps its column. The paper has none for L1.
    (default if board.ball.name == "l1" else autoattack)(board)
    suite_accuracy = board.unbroken.mean()
    for attack in filter(board.model.allows, _attacks(board.ball, grey)):
        # The paper attacks clean errors too, and scores the attack's last point alone.
        wrong = board.attack(attack, board.unproved)
        yield column(attack.name, (len(board.labels) - wrong) / len(board.labels))
    if board.model.gradients == "none":
        yield column("square", suite_accuracy)
    elif board.ball.name != "l1":
        yield column("autoattack", suite_accuracy)
        default(board)  # Where gradients are masked, it breaks examples that AutoAttack has left.
    board.finish_proofs()
    yield column("worst case", board.unbroken.mean())


def _attacks(ball: Ball, grey: bool) -> list[Attack]:
    def pgd(steps: int, fraction: float) -> PGD:
        # Outside Linf, the paper's PGD is foolbox's, which rescales where ours projects.
        return (PGD if ball.name == "linf" else DensePGD)(ball, steps, fraction * ball.epsilon, loss=LOSS)

    if ball.name == "l1":
        # The paper's SLIDE is foolbox's, whose projection inflates its short steps. Ours take their own.
        return [pgd(50, 0.05), SLIDE(ball, loss=LOSS)]
    if ball.name == "l2":
        return [pgd(100, 0.05) if grey else pgd(50, 0.1), CarliniWagner(ball)]
    return [FGSM(ball, loss=LOSS), *([] if grey else [pgd(20, 0.1)]), pgd(50, 0.033333), DeepFool(ball)]
