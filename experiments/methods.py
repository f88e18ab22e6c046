"""Tables 2 to 5: every method under every attack of the paper, then the worst case in each norm."""

from collections.abc import Iterator
from typing import Any

import numpy as np
from matplotlib.figure import Figure

from experiments import study
from experiments.study import Budget, Row

# The same attack for all, which neither grows nor has a bound term beside it.
_SAME_ATTACK = {"steps": 8, "adaptive": False, "bound_weight": 0.0}
_CLEAN = {"bound_weight": 0.0}
_METHODS: dict[str, tuple[dict[str, Any], dict[str, Any]]] = {
    "Standard": ({"method": "standard"}, {}),
    "FGSM-AT": ({"method": "fgsm_at"}, {}),
    "PGD-AT": ({"method": "pgd_at"}, _SAME_ATTACK),
    "ALP": ({"method": "alp"}, _SAME_ATTACK),
    "TRADES 1": ({"method": "trades", "beta": 1.0}, _SAME_ATTACK),
    "TRADES 6": ({"method": "trades"}, _SAME_ATTACK),
    "MMC": ({"method": "mmc"}, _SAME_ATTACK),
    "Orthogonal, α = 1": ({"alpha": 1.0}, _CLEAN),
    "Orthogonal": ({}, _SAME_ATTACK),
}


def compared(budget: Budget) -> dict[str, dict[str, Any]]:
    """Each row's settings: the paper's recipe at full size, and otherwise the fast one."""
    rows = {
        name: own | ({"recipe": "paper"} if budget.full else small) for name, (own, small) in _METHODS.items()
    }
    return rows | {"Default recipe": {}}


def measure(budget: Budget) -> Iterator[Row]:
    test = budget.test()
    for name, choices in compared(budget).items():
        report = budget.trained(**choices).score(test, attacks="paper")
        figures = study.bracket(report)
        columns = {
            f"{column.norm} {column.name}": study.percent(column.accuracy) for column in report.columns
        }
        yield {"method": name, "clean": figures["clean"], "certified": figures["certified"], **columns}


def plot(figure: Figure, rows: list[Row]) -> None:
    axes, places = figure.subplots(), np.arange(len(rows))
    bars = {
        "clean": ("Clean", "#cccccc"),
        "linf pgd50": ("Under PGD50 alone", "#f0b060"),
        "linf worst case": ("Under the worst of all attacks", "#3070b0"),
        "certified": ("Proved", "#40a060"),
    }
    for shift, (key, (label, colour)) in enumerate(bars.items()):
        axes.bar(places + 0.21 * (shift - 1.5), study.column(rows, key), 0.21, label=label, color=colour)
    axes.set_xticks(places, [row["method"].replace(", ", "\n").replace(" r", "\nr") for row in rows], size=9)
    axes.set(ylabel="Accuracy, %", ylim=(0, 100))
    figure.legend(loc="outside upper center", ncols=4, frameon=False)


if __name__ == "__main__":
    study.main("methods", __doc__, measure, plot, examples=200)
