"""From a classifier and images to a report."""

import dataclasses
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from roboc_keras import adapters, forward, heads, threats
from roboc_keras.attacks.compiled import require_count
from roboc_keras.balls import Ball
from roboc_keras.bounds import parallel
from roboc_keras.data import as_pixels
from roboc_keras.evaluation import adaptive, assembly, autoattack, lists, paper, stages
from roboc_keras.evaluation import radii as radius_search
from roboc_keras.evaluation.journal import Journal
from roboc_keras.evaluation.model_under_test import ModelUnderTest, gradients_of
from roboc_keras.evaluation.progress import Progress
from roboc_keras.evaluation.report import Report
from roboc_keras.evaluation.results import Column, Point
from roboc_keras.evaluation.scoreboard import Options, Scoreboard
from roboc_keras.inputs import checked, class_count, require_classes

_PROBED = 32


@forward.true_float32()
def evaluate(
    classifier: Any,
    images: Any,
    labels: Any = None,
    ball: Ball | Sequence[Ball] | None = None,
    *,
    attacks: lists.Choice | Sequence[lists.Choice] = "default",
    prove: float = 0,
    radii: bool = False,
    seed: int = 0,
    batch_size: int | None = None,
    attack_certified: bool = False,
    check_range: bool = True,
    class_names: Sequence[str] | None = None,
    files: Sequence[str | Path] | None = None,
    progress: bool = False,
    checkpoint_dir: str | Path | None = None,
) -> Report:
    """Bound the accuracy of `classifier`, from above and below, when each image may move within `ball`.

    `classifier` is anything that `adapt` takes. `images` are `(N, ...)`, floats in [0, 1] or uint8; a
    `tf.data.Dataset` of (images, labels) may take the place of both. `attacks` is "default", "autoattack",
    "paper", names such as "pgd20,square", `Attack` objects, or functions as `attacks.as_attack` takes them.
    Certified examples are left alone unless `attack_certified`. Each example that the bounds and attacks
    leave open gets up to `prove` seconds of branching. With a `checkpoint_dir`, the same call made again
    repeats no finished work. Several balls of one norm give the report of the largest, with a `curve`
    through all of them. With `radii`, the report has each example's largest proved and smallest broken ε.

    By default the batch holds 64 images, or as many as fit in memory. With `check_range`, a classifier that
    does far better on another input range than [0, 1] is refused. `files` name the images in the report.
    """
    if isinstance(images, tf.data.Dataset) and ball is None:
        labels, ball = None, labels
    balls = _ascending(ball)
    suite = attacks.strip().lower() if isinstance(attacks, str) else None
    if suite == "paper" and len(balls) > 1:
        raise ValueError("The paper suite takes one epsilon. For a curve, use another suite.")
    require_count("seed", seed, least=0)
    proofs = stages.proofs(prove)
    images, labels = checked(images, labels, allow_uint8=True)
    if files is not None and len(files) != len(images):
        raise ValueError(f"There are {len(images)} images, but {len(files)} `files`.")
    threats.require_pixel_units(balls[-1], images.shape[1:])
    classifier = adapters.adapt(classifier, images.shape[1:])
    require_classes(classifier, images.shape[1:], labels)
    gradients = gradients_of(classifier) != "none"
    plans = [[] if suite in lists.SUITES else lists.listed(attacks, ball, gradients) for ball in balls]
    probe = as_pixels(images[np.linspace(0, len(images) - 1, min(len(images), _PROBED)).astype(int)])
    names = _names(classifier, class_names, class_count(classifier, images.shape[1:]))
    forward.agrees(classifier, probe)
    if check_range:
        adapters.require_input_range(classifier, images, labels)
    journal = Journal(checkpoint_dir)
    started = journal.clock()
    model = ModelUnderTest(classifier, probe, batch_size, prune=suite in lists.SUITES)
    if prove and not model.obstacle():
        stages.verifier_of(model, probe)  # A network that is too large is refused before the attacks run.
    parts = len(threats.BUDGETS if suite == "paper" else balls)
    final_passes = len(labels) * radius_search.passes(model) if radii else 0
    bar = Progress(progress, parts, final_passes, journal.clock)
    options = Options(seed, attack_certified, bar, journal, proofs)
    if radii:
        radius_search.require_fixed(model)

    def board_for(ball: Ball) -> Scoreboard:
        bar.next_part()
        board = Scoreboard(model, images, labels, ball, options)
        if not board.no_certificate:
            bar.reserved = lambda: prove * len(board.open) / parallel.workers(len(board.open))
        return board

    columns: tuple[Column, ...] = ()
    curve, board = [], None
    proved_below, found = np.zeros(len(labels)), None
    with bar:
        for ball, plan in zip(balls, plans, strict=True):
            board, smaller = board_for(ball), board
            if smaller is not None:
                board.inherit(smaller)
                del smaller
            if suite == "paper":
                columns = paper.columns(board, board_for)
            elif suite in lists.SUITES:
                (adaptive.default if suite == "default" else autoattack.autoattack)(board)
            for number, attack in enumerate(plan):
                bar.expect(len(board.open) * sum(later.passes for later in plan[number:]))
                board.attack(attack)
            board.finish_proofs()
            if radii and ball is balls[-1]:
                bar.finish_parts()
                found = radius_search.measure(board, proved_below)
            proved_below[board.proved] = ball.epsilon
            title = suite if suite in lists.SUITES else ",".join(attack.name for attack in plan)
            report = assembly.report_of(board, names, title)
            curve.append(Point(ball.epsilon, report.robust_accuracy, report.certified_accuracy))
    return dataclasses.replace(
        report,
        seconds=journal.clock() - started,
        columns=columns,
        curve=tuple(curve if balls[1:] else ()),
        files=None if files is None else np.array(list(map(str, files))),
        prove=float(prove),
        proved_radii=found.proved if found and not report.no_certificate else None,
        broken_radii=found.broken if found else None,
    )


def _ascending(ball: Any) -> list[Ball]:
    balls = list(ball) if isinstance(ball, Sequence) else [ball]
    if not all(isinstance(item, Ball) for item in balls) or len({item.name for item in balls}) != 1:
        raise ValueError(
            f"`ball` must be a ball such as `Linf(0.3)`, or several of one norm, but is {ball!r}."
        )
    return sorted(set(balls), key=lambda item: item.epsilon)


def _names(classifier: keras.Model, given: Sequence[str] | None, classes: int) -> tuple[str, ...]:
    names = (heads.class_names(classifier) or range(classes)) if given is None else given
    if len(names) != classes:
        raise ValueError(f"The classifier has {classes} classes, but there are {len(names)} `class_names`.")
    return tuple(map(str, names))
