"""What an evaluation found, and the folder that keeps it."""

import dataclasses
import json
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any
from zipfile import BadZipFile

import numpy as np

from roboc_keras.evaluation import page, table
from roboc_keras.files import replacing, write_json

FORMAT_VERSION = 1


@dataclass(frozen=True)
class Stage:
    """One attack: the accuracy left after it, and how many examples it was run on and newly broke."""

    name: str
    robust_accuracy: float
    seconds: float
    budget: str
    attacked: int
    broken: int
    uses_gradients: bool


@dataclass(frozen=True)
class ClassFigures:
    name: str
    examples: int
    clean_accuracy: float
    robust_accuracy: float
    certified_accuracy: float | None


@dataclass(frozen=True)
class Column:
    """One column of the paper's tables: the accuracy under that attack alone."""

    name: str
    norm: str
    epsilon: float
    accuracy: float


@dataclass(frozen=True)
class Point:
    """One point of the accuracy-against-ε curve."""

    epsilon: float
    robust_accuracy: float
    certified_accuracy: float | None


@dataclass(frozen=True)
class Sample:
    """A broken example for the page, with the names of its true and its predicted class."""

    index: int
    clean: np.ndarray
    label: str
    prediction: str


@dataclass(frozen=True, repr=False)
class Report:
    """The true accuracy under attack lies between `certified_accuracy` and `robust_accuracy`.

    Accuracies are fractions. `robust_accuracy` is the classifier's accuracy on `adversarial`, which is
    float32 `(examples, height, width, channels)`. `upper_bound` is true where no gradient-free attack ran.
    Where `certified_accuracy` is None, `no_certificate` says why.
    """

    clean_accuracy: float
    robust_accuracy: float
    certified_accuracy: float | None
    examples: int
    norm: str
    epsilon: float
    seed: int
    suite: str
    upper_bound: bool
    no_certificate: str | None
    seconds: float
    attacks: tuple[Stage, ...]
    warnings: tuple[str, ...]
    classes: tuple[ClassFigures, ...]
    adversarial: np.ndarray = field(compare=False)
    labels: np.ndarray = field(compare=False)
    samples: tuple[Sample, ...] = field(default=(), compare=False)
    columns: tuple[Column, ...] = ()
    curve: tuple[Point, ...] = ()
    settings: dict[str, Any] = field(default_factory=dict)

    def __repr__(self) -> str:
        return table.render(self)

    def to_dict(self) -> dict[str, Any]:
        """The content of `report.json`."""
        content = {item.name: getattr(self, item.name) for item in dataclasses.fields(self) if item.compare}
        rows = {name: [dataclasses.asdict(row) for row in content[name]] for name in _ROWS}
        return {"format_version": FORMAT_VERSION, **content, **rows, "warnings": list(self.warnings)}

    def save(self, folder: str | Path) -> None:
        """Write `adversarial.npz`, `report.html` and, last, `report.json`, which marks a finished report."""
        folder = Path(folder)
        folder.mkdir(parents=True, exist_ok=True)
        with replacing(folder / "adversarial.npz") as arrays, replacing(folder / "report.html") as html:
            np.savez(arrays, images=self.adversarial, labels=self.labels)
            html.write_text(page.render(self), encoding="utf-8")
            (folder / "report.json").unlink(missing_ok=True)
        write_json(folder / "report.json", self.to_dict())

    @classmethod
    def load(cls, folder: str | Path) -> "Report":
        """A saved report. It has no `samples`: only the saved page keeps their clean images."""
        path = Path(folder) / "report.json"
        try:
            content = json.loads(path.read_text(encoding="utf-8"))
            if (version := content.pop("format_version")) > FORMAT_VERSION:
                raise ValueError(f"{path} has format {version}. Upgrade roboc_keras to open it.")
            content |= {name: tuple(kind(**row) for row in content[name]) for name, kind in _ROWS.items()}
            content["warnings"] = tuple(content["warnings"])
            with np.load(path.with_name("adversarial.npz")) as arrays:
                return cls(**content, adversarial=arrays["images"], labels=arrays["labels"])
        except (json.JSONDecodeError, AttributeError, KeyError, TypeError, EOFError, BadZipFile) as error:
            raise ValueError(f"{folder} is damaged, or not a report of roboc_keras ({error!r}).") from error


_ROWS = {"attacks": Stage, "classes": ClassFigures, "columns": Column, "curve": Point}
