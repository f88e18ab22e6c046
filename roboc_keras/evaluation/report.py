"""What an evaluation found, and the folder that keeps it."""

import dataclasses
import json
import statistics
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np

from roboc_keras import arrays
from roboc_keras.evaluation import page, table
from roboc_keras.files import replacing, write_json

FORMAT_VERSION = 2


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
    float32 `(examples, height, width, channels)`, and memory-mapped if it is large. `upper_bound` is true
    where no gradient-free attack ran. Where `certified_accuracy` is None, `no_certificate` says why.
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
    ignored_classes: tuple[str, ...] = ()
    """The classes that the classifier as good as never predicts, although the examples hold them."""
    split: str | None = None
    """Which images of the dataset were scored. Like `copies`, it is known only to `evaluate.py`."""
    copies: int | None = None
    """How many of the examples are copies of images in the dataset's training split."""

    @property
    def balanced_clean_accuracy(self) -> float:
        """The mean over the classes among the examples, which one large class cannot carry."""
        return statistics.fmean(row.clean_accuracy for row in self.classes)

    @property
    def balanced_robust_accuracy(self) -> float:
        return statistics.fmean(row.robust_accuracy for row in self.classes)

    def __repr__(self) -> str:
        return table.render(self)

    def to_dict(self) -> dict[str, Any]:
        """The content of `report.json`."""
        content = {item.name: getattr(self, item.name) for item in dataclasses.fields(self) if item.compare}
        rows = {name: [dataclasses.asdict(row) for row in content[name]] for name in _ROWS}
        texts = {name: list(content[name]) for name in _TEXTS}
        means = {name: getattr(self, name) for name in _MEANS}
        return {"format_version": FORMAT_VERSION, **means, **content, **rows, **texts}

    def save(self, folder: str | Path) -> None:
        """Write `adversarial.npz`, `report.html` and, last, `report.json`, which marks a finished report."""
        folder = Path(folder).expanduser()
        folder.mkdir(parents=True, exist_ok=True)
        with replacing(folder / "adversarial.npz") as npz, replacing(folder / "report.html") as html:
            arrays.save_npz(npz, images=self.adversarial, labels=self.labels)
            html.write_text(page.render(self), encoding="utf-8", errors="replace")
            (folder / "report.json").unlink(missing_ok=True)
        write_json(folder / "report.json", self.to_dict())

    @classmethod
    def load(cls, folder: str | Path) -> "Report":
        """A saved report. It has no `samples`: only the saved page keeps their clean images."""
        path = Path(folder).expanduser() / "report.json"
        try:
            content = json.loads(path.read_bytes())
            if (version := content.pop("format_version")) <= FORMAT_VERSION:
                return cls._restored(content, path.with_name("adversarial.npz"))
        except (ArithmeticError, AttributeError, KeyError, TypeError, ValueError) as error:
            raise ValueError(f"{folder} is damaged, or not a report of roboc_keras ({error!r}).") from error
        raise ValueError(f"{path} has format {version}. Upgrade roboc_keras to open it.")

    @classmethod
    def _restored(cls, content: dict[str, Any], npz: Path) -> "Report":
        """Format 1 lacks `ignored_classes`, `split` and `copies`, which take their defaults."""
        content = {name: value for name, value in content.items() if name not in _MEANS}
        content |= {name: tuple(kind(**row) for row in content[name]) for name, kind in _ROWS.items()}
        content |= {name: tuple(content[name]) for name in _TEXTS if name in content}
        content["settings"] = dict(content["settings"])
        images, labels = arrays.load_npz(npz, "images", "labels")
        report = cls(**content, adversarial=images, labels=labels)
        if not len(images) == len(labels) == report.examples:
            raise ValueError(f"{npz.name} does not hold {report.examples} examples")
        table.render(report)  # It fails on a value of the wrong type.
        return report


_ROWS = {"attacks": Stage, "classes": ClassFigures, "columns": Column, "curve": Point}
_TEXTS = ("warnings", "ignored_classes")
_MEANS = ("balanced_clean_accuracy", "balanced_robust_accuracy")
