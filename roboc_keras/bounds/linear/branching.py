"""Branch and bound on a reduced network: it ends in a proof, in a counterexample, or with its budget."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace

import numpy as np

from roboc_keras.bounds import rounding
from roboc_keras.bounds.linear import integer
from roboc_keras.bounds.linear.budget import Budget
from roboc_keras.bounds.linear.dual import Cases, Solution, checked, optimise
from roboc_keras.bounds.linear.reduced import Reduced, outwards

GOAL = -rounding.LEAST_MARGIN
_ROOT_STEPS = 30
_STEPS = 8
"""For each case after the first. It starts from the slopes and multipliers of the case that was split."""
_RANGE_STEPS = 20
_QUICK_CASES = 200
"""A search that needs more than these starts again, with tighter ranges for the units."""
_BATCH_ENTRIES = 2**17
_MOST_ENTRIES = 2**24
"""In each array of the cases that wait. A search that goes so deep would not end."""
_CANDIDATES = 8


@dataclass
class Search:
    """`breaks` is given changes of the pixels that seem to be adversarial, and says whether they are."""

    network: Reduced
    breaks: Callable[[np.ndarray], bool]
    budget: Budget

    def __post_init__(self) -> None:
        self.rivals = list(range(len(self.network.margins.offset)))
        """The rows of the margins that are not yet proved negative."""
        self.broken = False
        self._weights = np.zeros_like(self.network.lower)

    def proves(self, most_cases: float) -> bool:
        """Whether all margins are negative, bounding up to so many cases for each."""
        while self.rivals:
            rivals = np.array(self.rivals[: self._batch_size])
            root = self._bound(rivals, Cases.whole(self.network, len(rivals)), _ROOT_STEPS)
            left = np.argsort(-root.bounds)[: np.count_nonzero(~(root.bounds < GOAL))]
            self.rivals[: len(rivals)] = rivals[left].tolist()
            self._weights = abs(root.weights[left]).max(axis=0, initial=0)
            for index in left:
                if not self._proves_one(self.rivals[0], root.only([index]), most_cases):
                    return False
                del self.rivals[0]
        return True

    def decides(self) -> bool:
        """As `proves`, for as long as the budget lasts."""
        suits_solver = integer.suits(self.network)
        if self.proves(0 if suits_solver else _QUICK_CASES):
            return True
        if suits_solver:
            self._solve(Budget(seconds=self.budget.seconds / 2))
        if self.rivals and (self.broken or self.budget.spent):
            return False
        if self.rivals:
            self._tighten(Budget(seconds=self.budget.seconds / 4))
        return self.proves(math.inf)

    def _solve(self, budget: Budget) -> None:
        while self.rivals and not (self.broken or budget.spent):
            proved, changes = integer.solve(self.network, self.rivals[0], budget.seconds)
            if changes is not None:
                self._try(changes)
            if not proved:
                return
            del self.rivals[0]

    @property
    def _batch_size(self) -> int:
        return max(_BATCH_ENTRIES // (2 * len(self.network.lower) + self.network.pixels), 2)

    def _proves_one(self, rival: int, solution: Solution, most_cases: float) -> bool:
        """Depth first, so that few cases wait, and with the highest bounds first, to find a break early."""
        waiting: list[Cases] = []
        while not (self.broken or self.budget.spent):
            left = np.flatnonzero(~(solution.bounds < GOAL))
            if len(left):
                waiting.append(self._split(solution.only(left[np.argsort(solution.bounds[left])])))
            if not waiting:
                return True
            cases = _taken(waiting, self._batch_size)
            most_cases -= len(cases)
            if most_cases < sum(map(len, waiting)) or sum(c.lower.size for c in waiting) > _MOST_ENTRIES:
                break
            solution = self._bound(np.full(len(cases), rival), cases, _STEPS)
        return False

    def _bound(self, rivals: np.ndarray, cases: Cases, steps: int) -> Solution:
        """Bound a margin in each case, and try the worst points of the relaxation as counterexamples."""
        network = self.network
        solution = optimise(network, network.margins.rows(rivals), cases, steps, GOAL, self.budget)
        # A case with a higher bound than the one it came from has not converged. Its halves would do worse.
        (stuck,) = np.nonzero(solution.bounds > cases.known[:, 0])
        if len(stuck):
            objective = network.margins.rows(rivals[stuck])
            solution.update(
                stuck, optimise(network, objective, solution.cases[stuck], _ROOT_STEPS, GOAL, self.budget)
            )
        worst = solution.only(np.argsort(solution.bounds)[-_CANDIDATES:])
        self._try(np.vstack([worst.corner, worst.changes]))
        return solution

    def _try(self, changes: np.ndarray) -> None:
        changes = self.network.region.nearest(changes)
        margins = self.network.run(changes).max(axis=1)
        self.broken = self.broken or (bool(margins.max() > 0) and self.breaks(changes[margins.argmax()]))

    def _split(self, solution: Solution) -> Cases:
        """Halve each case at the unit whose line adds the most to the bound at the worst point.

        A case in which nothing bends is a linear programme, and goes on as it is.
        """
        network, cases = self.network, solution.cases
        bends = network.per_unit("bends", cases.lower, cases.upper)
        (divisible,) = np.nonzero(bends.any(axis=1))
        if not len(divisible):
            return cases
        lines, weights = network.lines(cases.lower, cases.upper), solution.weights
        inputs = solution.inputs.clip(cases.lower, cases.upper)
        exact = network.per_unit("__call__", inputs)
        above = lines.upper_slope * inputs + lines.upper_offset - exact
        # A lower line that can turn has been fitted to the worst point already.
        below = (exact - lines.lower_slope * inputs - lines.lower_offset) * (
            lines.least_slope == lines.most_slope
        )
        scores = np.maximum(weights * above, -weights * below)
        scores += 1e-4 * (abs(weights) + 1e-6) * (lines.upper_offset - lines.lower_offset)
        units = np.where(bends, scores, -np.inf)[divisible].argmax(axis=1)
        cuts = network.per_unit("cut", cases.lower, cases.upper)[divisible, units]
        halves, first = cases[np.repeat(divisible, 2)], 2 * np.arange(len(divisible))
        halves.upper[first, units] = halves.lower[first + 1, units] = cuts
        return halves if len(divisible) == len(cases) else Cases.joined([cases[~bends.any(axis=1)], halves])

    def _tighten(self, budget: Budget) -> None:
        """Optimise the range of each unit: layer by layer, and first those that weigh most in the margins."""
        network = replace(self.network, lower=self.network.lower.copy(), upper=self.network.upper.copy())
        scores, size = self._weights * (network.upper - network.lower), self._batch_size
        for index, (units, affine, _) in enumerate(network.layers[1:], 1):
            before = network.first(index)
            share = Budget(seconds=budget.seconds / (len(network.layers) - index))
            order = np.argsort(-scores[units])[: np.count_nonzero(scores[units])]
            for start in range(0, len(order), size):
                if share.spent:
                    break
                chosen = order[start : start + size]
                ends = affine.rows(np.tile(chosen, 2), np.repeat([-1, 1], len(chosen)))
                cases = optimise(
                    before, ends, Cases.whole(before, 2 * len(chosen)), _RANGE_STEPS, -np.inf, share
                ).cases
                below, above = checked(before, ends, cases).reshape(2, -1)
                lower, upper = outwards(-below, above)
                np.maximum.at(network.lower[units], chosen, lower)
                np.minimum.at(network.upper[units], chosen, upper)
        self.network = network


def _taken(waiting: list[Cases], count: int) -> Cases:
    """Remove up to `count` cases from the end of `waiting`."""
    parts: list[Cases] = []
    while waiting and sum(map(len, parts)) < count:
        parts.insert(0, waiting.pop())
    cases = Cases.joined(parts)
    if len(cases) > count:
        waiting.append(cases[np.arange(len(cases) - count)])
    return cases[-count:]
