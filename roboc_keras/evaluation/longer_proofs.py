"""More time for the open examples of a finished report, without repeating its attacks."""

import dataclasses
from pathlib import Path

import keras
import numpy as np

from roboc_keras import arrays, balls, forward
from roboc_keras.data import as_pixels
from roboc_keras.evaluation import assembly, stages
from roboc_keras.evaluation.journal import Journal
from roboc_keras.evaluation.model_under_test import ModelUnderTest
from roboc_keras.evaluation.progress import Progress
from roboc_keras.evaluation.report import Report
from roboc_keras.evaluation.scoreboard import Options, Scoreboard


def could_decide_more(report: Report, prove: float) -> bool:
    """Whether `prove` is more time than `report` had, and any example that proofs apply to is open."""
    is_open = not report.exact or any(p.robust_accuracy != p.certified_accuracy for p in report.curve)
    return prove > report.prove and report.certified_accuracy is not None and is_open


def can_carry_on(report: Report) -> bool:
    """A report keeps the examples of one ball alone, and older formats keep too little of them."""
    return report.decided_by is not None and not report.curve and not report.columns


@forward.true_float32()
def carried_on(
    report: Report,
    classifier: keras.Model,
    images: np.ndarray,
    prove: float,
    batch_size: int | None = None,
    progress: bool = False,
    checkpoint_dir: Path | None = None,
) -> Report:
    """`report`, which is of `classifier` and `images`, after `prove` seconds for each open example."""
    assert report.labels is not None and report.predictions is not None and report.class_names is not None
    rows = np.flatnonzero(report.verdicts == "open")
    ball, journal = balls.named(report.norm, report.epsilon), Journal(checkpoint_dir)
    started = journal.clock()
    model = ModelUnderTest(classifier, as_pixels(images[np.resize(rows, 8)]), batch_size, prune=True)
    branching = [proof for proof in stages.proofs(prove) if proof not in stages.proofs(0)]
    with Progress(progress, clock=journal.clock) as bar:
        bar.next_part()
        options = Options(report.seed, False, bar, journal, branching)
        board = Scoreboard(model, arrays.take(images, rows), report.labels[rows], ball, options)
        board.finish_proofs()
    predictions = _updated(report.adversarial_predictions, rows, board.settle())
    proved = _updated(np.asarray(report.verdicts == "proved"), rows, board.proved)
    broken = np.flatnonzero(~board.unbroken)
    share_open = len(rows) / report.examples
    new_stages = (
        dataclasses.replace(
            stage,
            robust_accuracy=round(report.robust_accuracy - share_open * (1 - stage.robust_accuracy), 12),
        )
        for stage in board.results
    )
    proved_radii, broken_radii = report.proved_radii, report.broken_radii
    if broken_radii is not None:
        distances = ball.norm(board.adversarial[broken] - as_pixels(board.images[broken])).numpy()
        broken_radii = _updated(broken_radii, rows[broken], np.minimum(np.float64(distances), ball.epsilon))
        proved_radii = _updated(proved_radii, rows[board.proved], ball.epsilon)
    decided_by = np.where(board.decided_by < 0, -1, len(report.stages) + board.decided_by)
    return dataclasses.replace(
        report,
        **assembly.figures(
            images, report.labels, report.class_names, report.predictions, predictions, proved
        ),
        adversarial=_updated(report.adversarial, rows[broken], board.adversarial[broken], journal.folder),
        decided_by=_updated(report.decided_by, rows, decided_by),
        proved_radii=proved_radii,
        broken_radii=broken_radii,
        stages=(*report.stages, *new_stages),
        seconds=report.seconds + journal.clock() - started,
        prove=float(prove),
    )


def _updated(
    array: np.ndarray | None, rows: np.ndarray, values: np.ndarray | float, folder: Path | None = None
) -> np.ndarray:
    """A copy of `array` with `values` in these `rows`. It lies in a file in `folder` if it is large."""
    assert array is not None
    copy = arrays.allocate(array.shape, array.dtype, folder)
    for target, source in zip(arrays.blocks(copy), arrays.blocks(array), strict=True):
        target[:] = source
    copy[rows] = values
    return copy
