"""What the studies share: their flags, runs and scores that survive a stop, and the CSV and the plot."""

import argparse
import csv
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import keras
from matplotlib.figure import Figure
from tabulate import tabulate

import roboc_keras as rk
from roboc_keras.files import write_csv

Row = dict[str, Any]


@dataclass(frozen=True)
class Trained:
    run: rk.runs.Run
    classifier: keras.Model

    def score(self, split: rk.data.Split, ball: Any = None, **options: Any) -> rk.Report:
        """By default in the ball that it was trained for. No finished attack is ever repeated."""
        return rk.evaluate(
            self.classifier,
            split.images,
            split.labels,
            ball or self.run.settings.ball,
            checkpoint_dir=self.run.folder.path / "studies",
            **options,
        )


@dataclass(frozen=True)
class Budget:
    """The size of a study. With `full`, None leaves `epochs` to the recipe and takes every test image."""

    full: bool
    dataset: str
    data_dir: str | None
    epochs: int | None
    examples: int | None

    def choices(self, **choices: Any) -> dict[str, Any]:
        """For `rk.runs.Run`."""
        shared = {"dataset": self.dataset, "data_dir": self.data_dir, "epochs": self.epochs}
        return {name: value for name, value in (shared | choices).items() if value is not None}

    def trained(self, **choices: Any) -> Trained:
        """The run under `runs/` with these settings, which is first trained or carried on if need be."""
        run = rk.runs.Run(self.choices(**choices))
        folder = run.folder.path
        if not ((folder / "config.json").exists() and rk.runs.read_config(folder)["finished"]):
            run.train()
        return Trained(run, keras.saving.load_model(folder / "model.keras"))

    def test(self) -> rk.data.Split:
        split = rk.data.load(self.dataset, data_dir=self.data_dir, splits=("test",)).test
        return rk.data.Split(split.images[: self.examples], split.labels[: self.examples])


def main(
    name: str,
    about: str,
    measure: Callable[[Budget], Iterable[Row]],
    plot: Callable[[Figure, list[Row]], None],
    *,
    dataset: str = "fashion_mnist",
    examples: int | None = 1000,
) -> None:
    parser = argparse.ArgumentParser(prog=f"python -m experiments.{name}", description=about)
    parser.add_argument("--full", action="store_true", help="whole recipes, and every test image")
    parser.add_argument("--dataset", default=dataset)
    parser.add_argument("--data_dir")
    parser.add_argument("--epochs", type=int, help="3, unless --full")
    parser.add_argument("--examples", type=int, help=f"test images: {examples or 'all'}, unless --full")
    parser.add_argument("--output_dir", type=Path, default=Path("runs/studies"))
    parser.add_argument("--replot", action="store_true", help="only draw the plot again, from the CSV")
    flags = parser.parse_args()
    small = (None, None) if flags.full else (3, examples)
    budget = Budget(
        flags.full, flags.dataset, flags.data_dir, flags.epochs or small[0], flags.examples or small[1]
    )
    # Named after the flags, so that a study of another size replaces nothing.
    sizes = [
        Path(budget.dataset).stem,
        flags.full and "full",
        flags.epochs,
        flags.examples and f"n{flags.examples}",
    ]
    table = flags.output_dir / f"{'_'.join(map(str, [name, *filter(None, sizes)]))}.csv"
    if not flags.replot:
        _write(table, measure(budget))
    figure = Figure(figsize=(9, 3.6), layout="constrained")
    plot(figure, _read(table))
    figure.savefig(table.with_suffix(".png"), dpi=100)
    print(f"\nWrote {table} and {table.with_suffix('.png')}")


def bracket(report: rk.Report) -> Row:
    """Clean, robust and certified accuracy, in percent."""
    return {name: percent(getattr(report, f"{name}_accuracy")) for name in ("clean", "robust", "certified")}


def percent(share: float | None) -> float | None:
    return None if share is None else round(100 * float(share), 2)


def grouped(rows: list[Row], key: str) -> dict[Any, list[Row]]:
    groups: dict[Any, list[Row]] = {}
    for row in rows:
        groups.setdefault(row[key], []).append(row)
    return groups


def column(rows: list[Row], key: str) -> list[float]:
    return [float(row[key] or "nan") for row in rows]


def _write(path: Path, measured: Iterable[Row], most_shown: int = 200) -> None:
    rows: list[Row] = []
    for row in measured:
        if not rows:
            print(tabulate([], list(row), "github"))
        rows.append(row)
        if len(rows) <= most_shown:
            print(tabulate([row.values()], tablefmt="orgtbl", disable_numparse=True), flush=True)
    path.parent.mkdir(parents=True, exist_ok=True)
    write_csv(path, rows)


def _read(path: Path) -> list[Row]:
    with path.open(newline="", encoding="utf-8") as file:
        return list(csv.DictReader(file))
