"""Figure 5: each method's accuracy against ε under PGD10, in each norm. PGD alone gives an upper bound."""

from collections.abc import Iterator

from matplotlib.figure import Figure

import roboc_keras as rk
from experiments import methods, study
from experiments.study import Budget, Row
from roboc_keras import threats

MULTIPLES = (0.0, 0.25, 0.5, 0.75, 1.0, 1.25, 1.5)
"""Of the paper's ε in each norm."""


def measure(budget: Budget) -> Iterator[Row]:
    test = budget.test()
    for name, choices in methods.compared(budget).items():
        trained = budget.trained(**choices)
        for norm in ("linf", "l2", "l1"):
            epsilon = threats.default_epsilon(norm, test.images.shape[1:])
            balls = [rk.balls.named(norm, round(multiple * epsilon, 6)) for multiple in MULTIPLES]
            for point in trained.score(test, balls, attacks="pgd10").curve:
                accuracy = study.percent(point.robust_accuracy)
                yield {"method": name, "norm": norm, "epsilon": point.epsilon, "accuracy": accuracy}


def plot(figure: Figure, rows: list[Row]) -> None:
    panels = figure.subplots(1, 3, sharey=True)
    for axes, (norm, of_norm) in zip(panels, study.grouped(rows, "norm").items(), strict=True):
        for method, points in study.grouped(of_norm, "method").items():
            axes.plot(study.column(points, "epsilon"), study.column(points, "accuracy"), ".-", label=method)
        axes.set_xlabel(f"{norm.title()} ε")
    panels[0].set_ylabel("Accuracy under PGD10, % (upper bound)")
    figure.legend(*panels[0].get_legend_handles_labels(), loc="outside right center", frameon=False)


if __name__ == "__main__":
    study.main("curves", __doc__, measure, plot, examples=500)
