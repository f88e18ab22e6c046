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
class Difference:
    """One accuracy of two models on the same examples.

    `low` and `high` are the paired 95% interval of `accuracy - other_accuracy`. `wins` counts the examples
    that only this model gets right, and `losses` those that only the other does.
    """

    name: str
    accuracy: Share
    other_accuracy: Share
    low: float
    high: float
    wins: int
    losses: int


@dataclass(frozen=True)
class Comparison:
    """How a model fares against another `model`, which was evaluated at `epsilon` and drew `warnings`."""

    model: str
    epsilon: float
    differences: tuple[Difference, ...]
    warnings: tuple[str, ...]


@dataclass(frozen=True)
class Sample:
    """A broken example for the page."""

    index: int
    clean: np.ndarray


@dataclass(frozen=True, repr=False)
class Results:
    """The true accuracy under attack lies between `certified_accuracy` and `robust_accuracy`.

    Accuracies are fractions. `robust_accuracy` is the classifier's accuracy on `adversarial`, which is
    float32 in the shape of the images, and memory-mapped if it is large. `upper_bound` is true where no
    gradient-free attack ran. Where `certified_accuracy` is None, `no_certificate` says why.

    The arrays have a row for each example. One that an older format did not keep is None, and so is
    `adversarial` in a report that was loaded without its `adversarial.npz`.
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
    adversarial: np.ndarray | None = field(default=None, compare=False)
    labels: np.ndarray | None = field(default=None, compare=False)
    verdicts: np.ndarray | None = field(default=None, compare=False)
    """Each example's `Verdict`."""
    predictions: np.ndarray | None = field(default=None, compare=False)
    """The class that each clean image gets, or -1 where the classifier returns NaN."""
    adversarial_predictions: np.ndarray | None = field(default=None, compare=False)
    decided_by: np.ndarray | None = field(default=None, compare=False)
    """The index in `stages` of the stage that proved or broke each example, or -1."""
    files: np.ndarray | None = field(default=None, compare=False)
    proved_radii: np.ndarray | None = field(default=None, compare=False)
    """The largest ε at which each example was proved, or 0. None without `radii`, or without certificates."""
    broken_radii: np.ndarray | None = field(default=None, compare=False)
    """The smallest ε at which each example was broken: 0 if it is wrong, and infinite if none was found."""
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
    class_names: tuple[str, ...] | None = None
    """A name for each of the classifier's outputs."""
    prove: float = 0.0
    """The seconds of branching that each open example was given."""
    comparison: Comparison | None = None

    @property
    def exact(self) -> bool:
        """Whether no example is open, so that `robust_accuracy` is the true accuracy under attack."""
        return self.robust_accuracy == (self.certified_accuracy or 0)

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

    def names_of(self, classes: np.ndarray) -> list[str]:
        """The names of labels or predictions."""
        if self.class_names is not None:
            return np.array([*self.class_names, "NaN"], object)[classes].tolist()
        # Formats 1 and 2 named only the classes that occur among the labels, and kept no predictions.
        assert self.labels is not None
        return [self.classes[row].name for row in np.searchsorted(np.unique(self.labels), classes)]
