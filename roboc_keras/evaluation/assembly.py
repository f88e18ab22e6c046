"""From a finished scoreboard to its report."""

from typing import Any

import numpy as np

from roboc_keras.data import as_pixels
from roboc_keras.evaluation import checks
from roboc_keras.evaluation.report import Report
from roboc_keras.evaluation.results import ClassFigures, Sample
from roboc_keras.evaluation.scoreboard import Scoreboard

_SAMPLES = 12


def report_of(board: Scoreboard, names: tuple[str, ...], suite: str) -> Report:
    warnings = checks.warnings(board, names)
    labels, predictions = board.labels, board.settle()
    no_certificate = board.no_certificate
    if (board.proved & (predictions != labels)).any():
        no_certificate = "An attack broke a certified example."
    proved = None if no_certificate else board.proved
    return Report(
        **figures(board.images, labels, names, board.clean_predictions, predictions, proved),
        examples=len(labels),
        norm=board.ball.name,
        epsilon=board.ball.epsilon,
        seed=int(board.options.seed),
        suite=suite,
        upper_bound=all(attack.needs_gradients for attack, _ in board.attacks),
        no_certificate=no_certificate,
        seconds=0.0,
        stages=tuple(board.results),
        gradients=board.model.gradients,
        warnings=warnings,
        ignored_classes=tuple(names[label] for label in checks.ignored_classes(board, len(names))),
        class_names=names,
        adversarial=board.adversarial,
        labels=labels,
        decided_by=board.decided_by,
    )


def figures(
    images: np.ndarray,
    labels: np.ndarray,
    names: tuple[str, ...],
    predictions: np.ndarray,
    adversarial_predictions: np.ndarray,
    proved: np.ndarray | None,
) -> dict[str, Any]:
    """The fields of a report that follow from each example's outcome. `proved` is None without bounds."""
    clean, robust = predictions == labels, adversarial_predictions == labels
    outcomes = [np.zeros_like(robust) if proved is None else proved, robust, clean]
    verdicts = np.select(outcomes, ["proved", "open", "broken"], "wrong")
    return {
        "clean_accuracy": float(clean.mean()),
        "robust_accuracy": float(robust.mean()),
        "certified_accuracy": None if proved is None else float(proved.mean()),
        "classes": _by_class(names, labels, clean, robust, proved),
        "predictions": predictions,
        "adversarial_predictions": adversarial_predictions,
        "verdicts": verdicts,
        "samples": samples(images, verdicts),
    }


def samples(images: np.ndarray, verdicts: np.ndarray | None) -> tuple[Sample, ...]:
    """Broken examples from all over the data, which may be sorted by class."""
    broken = np.flatnonzero(verdicts == "broken")
    shown = broken[np.linspace(0, len(broken) - 1, min(len(broken), _SAMPLES)).round().astype(int)]
    return tuple(Sample(int(index), as_pixels(images[index]).copy()) for index in shown)


def _by_class(
    names: tuple[str, ...],
    labels: np.ndarray,
    clean: np.ndarray,
    robust: np.ndarray,
    certified: np.ndarray | None,
) -> tuple[ClassFigures, ...]:
    counts = np.bincount(labels)
    present = np.flatnonzero(counts)

    def shares(hits: np.ndarray) -> list[Any]:
        return (np.bincount(labels, hits)[present] / counts[present]).tolist()

    floors: list[Any] = [None] * len(present) if certified is None else shares(certified)
    figures = zip(present, shares(clean), shares(robust), floors, strict=True)
    return tuple(ClassFigures(names[label], int(counts[label]), *rest) for label, *rest in figures)
