"""Figure 4 and Table 6: clean and AutoAttack accuracy against the length s of the centres, and against α."""

from collections.abc import Iterator

from matplotlib.figure import Figure

import roboc_keras as rk
from experiments import study
from experiments.study import Budget, Row

FULL = {"scale": (7, 8, 9, 10, 11, 12, 13), "alpha": (0.01, 0.05, 0.1, 0.15, 0.2, 0.3, 0.4, 0.5)}
SMALL = {"scale": (7, 10, 13), "alpha": (0.01, 0.15, 0.3, 0.5)}


def measure(budget: Budget) -> Iterator[Row]:
    test, recipe = budget.test(), "paper" if budget.full else None
    default = rk.recipes.resolve(budget.choices(recipe=recipe), test.images.shape[1:])
    for setting, values in (FULL if budget.full else SMALL).items():
        for value in values:
            # A choice that is left unmade lets the studies share the default run.
            changed = {} if value == getattr(default, setting) else {setting: float(value)}
            report = budget.trained(recipe=recipe, **changed).score(test, attacks="autoattack")
            yield {"setting": setting, "value": value, **study.bracket(report)}


def plot(figure: Figure, rows: list[Row]) -> None:
    panels = figure.subplots(1, 2, sharey=True)
    for axes, (setting, points) in zip(panels, study.grouped(rows, "setting").items(), strict=True):
        for key in ("clean", "robust", "certified"):
            axes.plot(study.column(points, "value"), study.column(points, key), "o-", label=key.title())
        axes.set_xlabel({"scale": "s", "alpha": "α"}[setting])
    panels[0].set_ylabel("Accuracy, %")
    panels[0].legend(frameon=False)


if __name__ == "__main__":
    study.main("sensitivity", __doc__, measure, plot)
