"""Figure 2: the time to build the centres against T, for 2^T features; the mean of 10."""

import timeit
from collections.abc import Iterator
from functools import partial

import numpy as np
from matplotlib.figure import Figure

from experiments import study
from experiments.study import Budget, Row
from roboc_keras import centers


def entry_by_entry(width: int, classes: int) -> np.ndarray:
    """GenerateOptMeans as Pang et al. (2018) state it. The library has the same matrix in closed form."""
    means = np.zeros((classes, width))
    means[0, 0] = 1
    for new in range(1, classes):
        for old in range(new):
            means[new, old] = -(1 / (classes - 1) + means[new] @ means[old]) / means[old, old]
        means[new, new] = np.sqrt(abs(1 - means[new] @ means[new]))
    return means.T


BUILDERS = {
    "Algorithm 1": centers.orthogonal,
    "GenerateOptMeans, entry by entry": entry_by_entry,
    "GenerateOptMeans, closed form": centers.max_mahalanobis,
}


def measure(budget: Budget) -> Iterator[Row]:
    for power in range(4, 13 if budget.full else 10):
        for case, classes in (("K = 10", 10), ("K = 2^T", 2**power)):
            for name, build in BUILDERS.items():
                seconds = timeit.timeit(partial(build, 2**power, classes), number=10) / 10
                yield {"classes": case, "builder": name, "T": power, "milliseconds": round(1000 * seconds, 4)}


def plot(figure: Figure, rows: list[Row]) -> None:
    panels = figure.subplots(1, 2, sharey=True)
    for axes, (case, of_case) in zip(panels, study.grouped(rows, "classes").items(), strict=True):
        for name, points in study.grouped(of_case, "builder").items():
            axes.semilogy(study.column(points, "T"), study.column(points, "milliseconds"), ".-", label=name)
        axes.set(title=case, xlabel="T, for 2^T features")
    panels[0].set_ylabel("Milliseconds")
    panels[0].legend(frameon=False)


if __name__ == "__main__":
    study.main("centers", __doc__, measure, plot)
