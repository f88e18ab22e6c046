"""What each ingredient of the fast recipe is worth: runs that each leave one out."""

from collections.abc import Iterator

from matplotlib.figure import Figure

import roboc_keras as rk
from experiments import heads, study
from experiments.study import Budget, Row

ATTACKS = "apgd-ce30,square1000"
"""They meet the validation split."""


def scored(budget: Budget, runs: dict[str, Row]) -> Iterator[Row]:
    for name, choices in runs.items():
        try:
            trained = budget.trained(**choices)
        except ArithmeticError:
            yield {"run": f"{name} (collapsed)", **dict.fromkeys(("clean", "robust", "certified"))}
        else:
            yield {
                "run": name,
                **study.bracket(trained.score(trained.run.images.validation, attacks=ATTACKS)),
            }


def measure(budget: Budget) -> Iterator[Row]:
    default = rk.runs.Run(budget.choices()).settings
    unbounded = {"bound_weight": 0.0, "steps": default.steps, "adaptive": False}
    runs: dict[str, Row] = {
        "default": {},
        **{f"warm start, seed {seed}": {"seed": seed, "warm_start": True} for seed in range(heads.SEEDS)},
        "no bound term": unbounded,
        "no bound term, no warm start": unbounded | {"warm_start": False},
        "ordinary head": heads.ordinary(default) | {"warm_start": True},
        "no ramp": {"ramp": 0.0},
    }
    return scored(budget, runs)


def plot(figure: Figure, rows: list[Row]) -> None:
    axes = figure.subplots()
    for key in ("clean", "robust", "certified"):
        axes.barh([row["run"] for row in rows], study.column(rows, key), label=key.title())
    axes.invert_yaxis()
    axes.set(xlabel="Accuracy, %", xlim=(0, 100))
    axes.legend(frameon=False)


if __name__ == "__main__":
    study.main("ablation", __doc__, measure, plot)
