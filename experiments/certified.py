"""What each ingredient of the certified recipe is worth: three seeds, and runs that each leave one out."""

from collections.abc import Iterator

import roboc_keras as rk
from experiments import ablation, heads, study
from experiments.study import Budget, Row


def measure(budget: Budget) -> Iterator[Row]:
    shared: Row = {"recipe": "certified"} | ({} if budget.full else {"width": 64, "validations": 1})
    default = rk.runs.Run(budget.choices(**shared)).settings
    changes: dict[str, Row] = {
        **{f"seed {seed}": {"seed": seed} for seed in range(heads.SEEDS)},
        "equal steps": {"sparse_steps": False, "learning_rate": 0.02},
        "no attack": {"bound_weight": 1.0, "alpha": 1 - default.bound_weight * (1 - default.alpha)},
        "training at epsilon itself": {"epsilon_factor": 1.0},
        "Adam for the dense layer": {"muon_for_dense": False},
        "no cross-entropy": {"cross_entropy_weight": 0.0},
        "ordinary head": heads.ordinary(default),
    }
    return ablation.scored(budget, {name: shared | change for name, change in changes.items()})


if __name__ == "__main__":
    study.main("certified", __doc__, measure, ablation.plot, dataset="mnist")
