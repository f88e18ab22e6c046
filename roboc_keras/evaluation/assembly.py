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
    clean, robust = board.clean_predictions == labels, predictions == labels
    no_certificate = board.no_certificate
    if (board.proved & ~robust).any():
        no_certificate = "An attack broke a certified example."
    certified = None if no_certificate else board.proved
    proved = robust & (False if certified is None else certified)
    return Report(
        clean_accuracy=float(clean.mean()),
        robust_accuracy=float(robust.mean()),
        certified_accuracy=None if certified is None else float(certified.mean()),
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
        classes=_by_class(names, labels, clean, robust, certified),
        adversarial=board.adversarial,
        labels=labels,
        verdicts=np.select([proved, robust, clean], ["proved", "open", "broken"], "wrong"),
        samples=tuple(
            Sample(
                index=int(index),
                clean=as_pixels(board.images[index]).copy(),
                label=names[labels[index]],
                prediction=names[predictions[index]] if predictions[index] >= 0 else "NaN",
            )
            for index in np.flatnonzero(clean & ~robust)[:_SAMPLES]
        ),
    )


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
