"""The columns of the paper's tables (Xu, Li and Yang, 2021), each scored as the paper scores it."""

from collections.abc import Callable, Iterator

from roboc_keras.attacks import FGSM, PGD, SLIDE, Attack, CarliniWagner, DeepFool, DensePGD
from roboc_keras.balls import Ball, named
from roboc_keras.evaluation.adaptive import default
from roboc_keras.evaluation.autoattack import autoattack
from roboc_keras.evaluation.report import Column
from roboc_keras.evaluation.search import Search
from roboc_keras.threats import BUDGETS, default_epsilon, is_mnist_shaped

LOSS = "plain_ce"


def columns(search: Search, search_in: Callable[[Ball], Search]) -> tuple[Column, ...]:
    """Table 5's columns for 28×28 grey images, and else those of Tables 2 to 4; then each norm's worst case.

    `search` is for the user's ball, which replaces the paper's of that norm.
    """
    shape = search.images.shape[1:]
    grey = is_mnist_shaped(shape)
    found: list[Column] = []
    for norm in BUDGETS:
        ball = named(norm, default_epsilon(norm, shape))
        found += _columns_of(search if norm == search.ball.name else search_in(ball), grey)
    return tuple(sorted(found, key=lambda column: column.name == "worst case"))


def _columns_of(search: Search, grey: bool) -> Iterator[Column]:
    def column(name: str, accuracy: float) -> Column:
        return Column(name, search.ball.name, search.ball.epsilon, float(accuracy))

    # AutoAttack goes first, so that no other attack helps its column. The paper has none for L1.
    (default if search.ball.name == "l1" else autoattack)(search)
    suite_accuracy = search.standing.mean()
    for attack in _attacks(search.ball, grey):
        # The paper attacks clean errors too, and scores the attack's last point alone.
        wrong = search.run(attack, search.uncertified).sum()
        yield column(attack.name, (len(search.labels) - wrong) / len(search.labels))
    if search.ball.name != "l1":
        yield column("autoattack", suite_accuracy)
    yield column("worst case", search.standing.mean())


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
