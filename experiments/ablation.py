"""What each ingredient of the fast and certified recipes is worth: runs that each leave one out."""

from collections.abc import Iterator

from matplotlib.figure import Figure

import roboc_keras as rk
from experiments import heads, study
from experiments.study import Budget, Row

ATTACKS = "apgd-ce30,square1000"
"""They meet the validation split."""


def measure(budget: Budget) -> Iterator[Row]:
    for name, choices in (_fast(budget) | _certified(budget)).items():
        try:
            trained = budget.trained(**choices)
        except ArithmeticError:
            yield {"run": f"{name} (collapsed)", **dict.fromkeys(("clean", "robust", "certified"))}
        else:
            yield {
                "run": name,
                **study.bracket(trained.score(trained.run.images.validation, attacks=ATTACKS)),
            }


def _fast(budget: Budget) -> dict[str, Row]:
    default = rk.runs.Run(budget.choices()).settings
    unbounded = {"bound_weight": 0.0, "steps": default.steps, "adaptive": False}
    return {
        "default": {},
        **{f"warm start, seed {seed}": {"seed": seed, "warm_start": True} for seed in range(heads.SEEDS)},
        "no bound term": unbounded,
        "no bound term, no warm start": unbounded | {"warm_start": False},
        "ordinary head": heads.ordinary(default) | {"warm_start": True},
        "no ramp": {"ramp": 0.0},
    }


def _certified(budget: Budget) -> dict[str, Row]:
    shared = {"recipe": "certified", "width": 64, "validations": 1}
    default = rk.runs.Run(budget.choices(**shared)).settings
    changes: dict[str, Row] = {
        **{f"seed {seed}": {"seed": seed} for seed in range(heads.SEEDS)},
        "equal steps": {"sparse_steps": False, "learning_rate": 0.02},
        "no attack": {"bound_weight": 1.0, "alpha": 1 - default.bound_weight * (1 - default.alpha)},
        "training at epsilon itself": {"epsilon_factor": 1.0},
        "Adam for the dense layer": {"muon_for_dense": False},
        "ordinary head": heads.ordinary(default),
    }
    return {f"certified: {name}": shared | change for name, change in changes.items()}


def plot(figure: Figure, rows: list[Row]) -> None:
    axes = figure.subplots()
    for key in ("clean", "robust", "certified"):
        axes.barh([row["run"] for row in rows], study.column(rows, key), label=key.title())
    axes.invert_yaxis()
    axes.set(xlabel="Accuracy, %", xlim=(0, 100))
    axes.legend(frameon=False)


if __name__ == "__main__":
    study.main("ablation", __doc__, measure, plot)
