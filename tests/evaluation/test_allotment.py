"""Which examples an attack gets, on a board where the test says what each attack achieves."""

from unittest.mock import Mock

import numpy as np
import pytest

import roboc_keras as rk
from roboc_keras.attacks import APGD, Square
from roboc_keras.evaluation.allotment import FEWEST, Allotment
from roboc_keras.evaluation.progress import Progress

BALL = rk.Linf(0.1)
SHORT, LONG = Square(BALL, 250), Square(BALL, 5000)


class Board:
    """Example i has the margin -(i + 1), so its index is its place in the queue."""

    def __init__(self, count=1000):
        self.margins = -np.arange(1.0, count + 1)
        self.clean_margins = self.margins - 1
        self.unbroken = np.ones(count, bool)
        self.reachable, self.attacked = self.margins.copy(), []
        self.progress, self.attacks = Mock(Progress), []

    @property
    def open(self):
        return np.flatnonzero(self.unbroken)

    def open_among(self, indices):
        return indices[self.unbroken[indices]]

    def attack(self, attack, indices, carry_on):
        self.attacked += list(indices)
        self.margins[indices] = self.reachable[indices]
        self.unbroken &= self.margins <= 0


@pytest.mark.parametrize(("attack", "count"), [(SHORT, 40), (LONG, FEWEST)])
def test_an_attack_that_finds_nothing_gets_a_trial_on_the_nearest(attack, count):
    board = Board()
    board.reachable *= 0.6
    Allotment(board).attack_nearest(attack, False)
    assert board.attacked == list(range(count))


@pytest.mark.parametrize("share_left", [-1, 0.4], ids=["broken", "halfway"])
def test_an_attack_goes_on_while_it_finds(share_left):
    board = Board()
    board.reachable[[30, 70, 100]] *= share_left
    Allotment(board).attack_nearest(SHORT, False)
    assert board.attacked == list(range(320))
    assert sum(call.args[0] for call in board.progress.expect_more.mock_calls) == (320 - 40) * SHORT.passes


def test_many_finds_put_the_later_doublings_into_the_time_left_at_once():
    board = Board()
    board.reachable[[5, 24, 28, 32, 36, 70]] = 1
    Allotment(board).attack_nearest(SHORT, False)
    assert board.attacked == list(range(160))
    announced = 40 + np.cumsum(
        [call.args[0] / SHORT.passes for call in board.progress.expect_more.mock_calls]
    )
    assert list(announced) == [320, 160]


def test_no_example_is_left_out_where_margins_do_not_predict_breaks():
    allotment = Allotment(board := Board())
    for attack, first in ((SHORT, 0), (LONG, 7)):
        board.reachable[first::20] = 1
        allotment.attack_nearest(attack, False)
        assert not board.unbroken[first::20].any()


def test_each_kind_starts_where_its_own_finds_were():
    allotment = Allotment(board := Board())
    board.reachable[[99, 199, 299]] = 1
    allotment.attack_all(SHORT, False)
    assert len(allotment.first(LONG, False)) == 200
    assert len(allotment.first(LONG, True)) == FEWEST
    assert len(allotment.first(APGD(BALL, targets=9), False)) == 6


@pytest.mark.parametrize(("breaks", "count"), [(50, 250), (100, 900)])
def test_many_breaks_by_square_buy_it_examples_even_after_a_round_without_any(breaks, count):
    for attack, expected in ((SHORT, count), (APGD(BALL), 0)):
        allotment = Allotment(board := Board())
        board.reachable[:breaks] = 1
        allotment.attack_all(attack, False)
        allotment.end_round()
        assert len(allotment.first(attack, False)) == expected


def test_what_square_broke_in_an_earlier_suite_counts_too():
    board = Board()
    board.attacks = [(LONG, Mock(broken=50)), (APGD(BALL), Mock(broken=500))]
    allotment = Allotment(board)
    allotment.end_round()
    assert [len(allotment.first(attack, False)) for attack in (SHORT, APGD(BALL))] == [250, 0]


def test_examples_whose_margins_never_moved_are_always_attacked():
    board = Board()
    board.clean_margins[900:] = board.margins[900:]
    allotment = Allotment(board)
    allotment.attack_nearest(SHORT, False)
    assert board.attacked == [*range(40), *range(900, 1000)]
    allotment.end_round()
    assert list(allotment.first(LONG, False)) == list(range(900, 1000))


@pytest.mark.parametrize(
    ("reached", "goes_on"), [([1], True), ([-0.1], False), ([-0.1, -0.1], True), ([], False)]
)
def test_a_kind_goes_on_after_a_break_or_two_finds(reached, goes_on):
    allotment = Allotment(board := Board())
    board.reachable[: len(reached)] = reached
    allotment.attack_nearest(SHORT, True)
    assert bool(len(allotment.first_in_a_later_round(LONG, False))) == goes_on
    allotment.end_round()
    assert bool(len(allotment.first(LONG, False))) == bool(len(allotment.first(APGD(BALL), True))) == goes_on
    assert not len(allotment.first(APGD(BALL), False))
