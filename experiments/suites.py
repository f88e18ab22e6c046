"""Is the default suite as strong as AutoAttack? Both on every method of the first study, in each norm."""

from collections.abc import Iterator

import numpy as np
from matplotlib.figure import Figure

import roboc_keras as rk
from experiments import methods, study
from experiments.study import Budget, Row
from roboc_keras import threats
from roboc_keras.evaluation.comparison import compare


def measure(budget: Budget) -> Iterator[Row]:
    test = budget.test()
    for name, choices in methods.compared(budget).items():
        trained = budget.trained(**choices)
        for norm in ("linf", "l2", "l1"):
            ball = rk.balls.named(norm, threats.default_epsilon(norm, test.images.shape[1:]))
            reference = trained.score(test, ball, attacks="autoattack")
            differences = compare(trained.score(test, ball), reference, "autoattack").differences
            robust = next(difference for difference in differences if difference.name == "robust")
            yield {
                "method": name,
                "norm": norm,
                "default": study.percent(robust.accuracy),
                "autoattack": study.percent(robust.other_accuracy),
                "only default breaks": robust.losses,
                "only autoattack breaks": robust.wins,
            }


def plot(figure: Figure, rows: list[Row]) -> None:
    panels = figure.subplots(1, 3, sharey=True)
    for axes, (norm, of_norm) in zip(panels, study.grouped(rows, "norm").items(), strict=True):
        gaps = np.subtract(study.column(of_norm, "default"), study.column(of_norm, "autoattack"))
        axes.barh([row["method"] for row in of_norm], gaps)
        axes.axvline(0, color="black", linewidth=1)
        axes.set_xlabel(f"{norm.title()}: points above AutoAttack")


if __name__ == "__main__":
    study.main("suites", __doc__, measure, plot, examples=200)
