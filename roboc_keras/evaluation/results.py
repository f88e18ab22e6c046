"""What an evaluation found, as plain data."""

import statistics
from dataclasses import dataclass, field
from typing import Annotated, Any, Literal

import msgspec
import numpy as np

Share = Annotated[float, msgspec.Meta(ge=0, le=1)]
Verdict = Literal["wrong", "broken", "open", "proved"]
Gradients = Literal["own", "surrogate", "none"]


@dataclass(frozen=True)
class StageResult:
    """What one stage did. `kind` is "attack" or "proof".

    It was given `attacked` examples, newly broke `broken` and proved `proved`, and left `robust_accuracy`.
    """

    name: str
    kind: str
    robust_accuracy: Share
    seconds: float
    budget: str
    attacked: int
    broken: int
    proved: int
    uses_gradients: bool


@dataclass(frozen=True)
class ClassFigures:
    name: str
    examples: int
    clean_accuracy: Share
    robust_accuracy: Share
    certified_accuracy: Share | None


@dataclass(frozen=True)
class Column:
    """One column of the paper's tables: the accuracy under that attack alone."""

    name: str
    norm: str
    epsilon: float
    accuracy: Share


@dataclass(frozen=True)
class Point:
    """One point of the accuracy-against-ε curve."""

    epsilon: float
    robust_accuracy: Share
    certified_accuracy: Share | None


@dataclass(frozen=True)
class Sample:
    """A broken example for the page, with the names of its true and its predicted class."""

    index: int
    clean: np.ndarray
    label: str
    prediction: str


@dataclass(frozen=True, repr=False)
class Results:
    """The true accuracy under attack lies between `certified_accuracy` and `robust_accuracy`.

    Accuracies are fractions. `robust_accuracy` is the classifier's accuracy on `adversarial`, which is
    float32 in the shape of the images, and memory-mapped if it is large. `upper_bound` is true where no
    gradient-free attack ran. Where `certified_accuracy` is None, `no_certificate` says why.
    """

    clean_accuracy: Share
    robust_accuracy: Share
    certified_accuracy: Share | None
    examples: int
    norm: str
    epsilon: float
    seed: int
    suite: str
    upper_bound: bool
    no_certificate: str | None
    seconds: float
    stages: tuple[StageResult, ...]
    warnings: tuple[str, ...]
    classes: Annotated[tuple[ClassFigures, ...], msgspec.Meta(min_length=1)]
    adversarial: np.ndarray = field(compare=False)
    labels: np.ndarray = field(compare=False)
    verdicts: np.ndarray | None = field(compare=False)
    """Each example's `Verdict`. None in a report that was first written in format 1, which kept none."""
    samples: tuple[Sample, ...] = field(default=(), compare=False)
    columns: tuple[Column, ...] = ()
    curve: tuple[Point, ...] = ()
    settings: dict[str, Any] = field(default_factory=dict)
    ignored_classes: tuple[str, ...] = ()
    """The classes that the classifier almost never predicts, although the examples hold them."""
    split: str | None = None
    """Which images of the dataset were scored. Like `copies`, it is known only to `evaluate.py`."""
    copies: int | None = None
    """How many of the examples are copies of images in the dataset's training split."""
    gradients: Gradients = "own"
    """Whose gradients the attacks followed: the model's, a surrogate's, or none."""

    @property
    def attacks(self) -> tuple[StageResult, ...]:
        """The stages without the proofs."""
        return tuple(stage for stage in self.stages if stage.kind == "attack")

    @property
    def balanced_clean_accuracy(self) -> float:
        """The mean over the classes among the examples, which one large class cannot carry."""
        return statistics.fmean(row.clean_accuracy for row in self.classes)

    @property
    def balanced_robust_accuracy(self) -> float:
        return statistics.fmean(row.robust_accuracy for row in self.classes)
