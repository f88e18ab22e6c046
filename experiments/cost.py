"""Figure 6: each method's training time for an epoch, from timed steps. Run it on an idle machine."""

import time
from collections.abc import Iterator

from matplotlib.figure import Figure

import roboc_keras as rk
from experiments import methods, study
from experiments.study import Budget, Row

STEPS = 30


def measure(budget: Budget) -> Iterator[Row]:
    for name, choices in methods.compared(budget).items():
        run = rk.runs.Run(budget.choices(**choices))
        steps = min(STEPS, run.schedule.steps_per_epoch)
        batches = run.images.batches(run.settings.batch_size, seed=0, epoch=0)
        run.trainer.fit(batches.take(2), shuffle=False, verbose=0)  # Compiles.
        started = time.perf_counter()
        run.trainer.fit(batches.take(steps), shuffle=False, verbose=0)
        seconds = (time.perf_counter() - started) / steps * run.schedule.steps_per_epoch
        yield {"method": name, "seconds": round(seconds, 1)}


def plot(figure: Figure, rows: list[Row]) -> None:
    axes = figure.subplots()
    axes.bar_label(axes.barh([row["method"] for row in rows], study.column(rows, "seconds")), padding=3)
    axes.invert_yaxis()
    axes.set_xlabel("Seconds for an epoch")


if __name__ == "__main__":
    study.main("cost", __doc__, measure, plot)
