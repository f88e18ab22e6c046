"""Does the orthogonal head beat an ordinary one? The fast recipe with each, all else equal, on 3 seeds."""

from collections.abc import Iterator

from matplotlib.figure import Figure

import roboc_keras as rk
from experiments import study
from experiments.study import Budget, Row

SEEDS = 3


def ordinary(settings: rk.recipes.Settings) -> dict[str, object]:
    """The choices that differ from `settings` only in a trainable head and cross-entropy."""
    return {"method": "pgd_at", "alpha": settings.alpha, "bound_weight": settings.bound_weight}


def measure(budget: Budget) -> Iterator[Row]:
    test = budget.test()
    default = rk.recipes.resolve(budget.choices(), test.images.shape[1:])
    for head, choices in {"Orthogonal": {}, "Ordinary": ordinary(default)}.items():
        for seed in range(SEEDS):
            report = budget.trained(**choices, seed=seed or None).score(test, attacks="autoattack")
            yield {"head": head, "seed": seed, **study.bracket(report)}


def plot(figure: Figure, rows: list[Row]) -> None:
    for axes, key in zip(figure.subplots(1, 3), ("clean", "robust", "certified"), strict=True):
        axes.plot([row["head"] for row in rows], study.column(rows, key), "o", alpha=0.6)
        axes.margins(0.5)
        axes.set_title(f"{key.title()} accuracy, %")


if __name__ == "__main__":
    study.main("heads", __doc__, measure, plot)
