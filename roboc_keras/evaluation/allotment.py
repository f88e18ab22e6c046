"""How many examples each attack of the default suite gets, judging by what its kind has been finding.

The open examples stand in a queue, with the highest margin, and so the nearest to a break, first. A *find*
is an example that an attack breaks, or brings at least halfway to a break: as much again would do it.
"""

import math
from collections import Counter

import numpy as np

from roboc_keras.attacks import Attack
from roboc_keras.evaluation.scoreboard import Scoreboard

TRIAL_PASSES = 10
"""An attack that finds nothing spends about this many passes for each open example, all on the nearest."""
FEWEST = 4
"""However long an attack is, it is tried on this many examples."""
WORTHWHILE = 2
"""A kind of attack goes on to the next round with this score: 2 for a break, and 1 for any other find."""
DISTRUST = 0.1
"""A kind that has broken this share of all examples late takes every example, whatever its margin.

Such breaks show that margins are a poor guide on this model. Half as many give it a quarter of the examples.
"""

Kind = tuple[type, bool]


class Allotment:
    """Runs attacks on `board`, and remembers what each kind of attack has found, and how far down the queue.

    It decides from margins alone and never by the clock, so a resumed evaluation decides the same.
    """

    def __init__(self, board: Scoreboard) -> None:
        self._board = board
        self._depths: dict[tuple[Kind, bool], int] = {}
        self._scores: Counter[Kind] = Counter()
        self._late_breaks: Counter[Kind] = Counter()
        self._paying: set[Kind] | None = None
        for attack, result in board.attacks:  # Those of another suite, on the same board.
            if not attack.needs_gradients:
                self._late_breaks[_kind(attack)] += result.broken

    def end_round(self) -> None:
        """Retire the kinds that have found too little since the last call."""
        self._paying = self._paying_so_far()
        self._scores.clear()

    def first(self, attack: Attack, carry_on: bool) -> np.ndarray:
        """The examples that `attack` starts with: a trial, or as far as the median find of the last such run.

        Even if it is retired, it takes those that `DISTRUST` gives it, and any whose margin has never moved.
        """
        return self._first(attack, carry_on, self._paying)

    def first_in_a_later_round(self, attack: Attack, carry_on: bool) -> np.ndarray:
        """What `first` would give if this round ended now."""
        return self._first(attack, carry_on, self._paying_so_far())

    def _paying_so_far(self) -> set[Kind]:
        return {kind for kind, score in self._scores.items() if score >= WORTHWHILE}

    def _first(self, attack: Attack, carry_on: bool, paying: set[Kind] | None) -> np.ndarray:
        queue, unmoved = _queue(self._board)
        total = len(self._board.unbroken)
        count = int(total * (self._late_breaks[_kind(attack)] / (DISTRUST * total)) ** 2)
        # Gradient steps that carry on are cheap, and finish what any other kind has begun.
        finishes = carry_on and attack.needs_gradients and paying
        if paying is None or _kind(attack) in paying or finishes:
            trial = math.ceil(TRIAL_PASSES * len(queue) / attack.passes)
            count = max(count, trial, FEWEST, self._depths.get((_kind(attack), carry_on), 0))
        return queue[: unmoved + count]

    def attack_all(self, attack: Attack, carry_on: bool) -> None:
        _, breaks = self._attack(attack, carry_on, len(self._board.open))
        # The first gradient attacks break many examples of any model.
        if not attack.needs_gradients:
            self._late_breaks[_kind(attack)] += breaks

    def attack_nearest(self, attack: Attack, carry_on: bool) -> None:
        """Attack the `first` examples, and double their number until the later half of them gives no find."""
        if count := len(self.first(attack, carry_on)):
            finds, breaks = self._attack(attack, carry_on, count)
            self._scores[_kind(attack)] += finds + breaks
            self._late_breaks[_kind(attack)] += breaks

    def _attack(self, attack: Attack, carry_on: bool, count: int) -> tuple[int, int]:
        """Returns the number of finds, and how many of them are breaks."""
        board = self._board
        queue, _ = _queue(board)
        before, done, expected = board.margins[queue], 0, count
        while True:
            # A handful of examples take hardly less time than twice as many, so none are left over.
            count = len(queue) if len(queue) <= count + FEWEST else count
            board.attack(attack, board.open_among(np.sort(queue[done:count])), carry_on=carry_on)
            after, broken = board.margins[queue], ~board.unbroken[queue]
            places = 1 + np.flatnonzero(broken | ((after > before) & (after >= before / 2)))
            late_finds = int(np.count_nonzero(2 * places > count))
            if count == len(queue) or not late_finds:
                break
            done, count = count, 2 * count
            # Each doubling finds about half as much as the last, so many finds mean that more will follow.
            earlier, expected = expected, min(late_finds * count, len(queue))
            board.progress.expect_more(attack.passes * (expected - earlier))
        self._depths[_kind(attack), carry_on] = math.ceil(np.median(places)) if places.size else 0
        return places.size, int(broken.sum())


def _queue(board: Scoreboard) -> tuple[np.ndarray, int]:
    """The open examples in order, and how many at the front have margins that no attack has moved.

    Such a margin does not tell how near a break is.
    """
    indices = board.open
    margins, clean = board.margins[indices], board.clean_margins[indices]
    moved = margins - clean > 1e-5 * np.abs(clean)
    return indices[np.lexsort((-margins, moved))], int(np.count_nonzero(~moved))


def _kind(attack: Attack) -> Kind:
    """Attacks of one kind differ in little but their budgets and their starting points."""
    return type(attack), bool(getattr(attack, "targets", 0))
