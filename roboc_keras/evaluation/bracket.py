"""From a classifier and images to a report."""

import dataclasses
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import keras
import numpy as np

from roboc_keras import adapters, forward, heads, threats
from roboc_keras.attacks import Attack
from roboc_keras.attacks.compiled import require_count
from roboc_keras.balls import Ball
from roboc_keras.data import as_pixels
from roboc_keras.evaluation import adaptive, autoattack, checks, lists, paper
from roboc_keras.evaluation.journal import Journal
from roboc_keras.evaluation.report import ClassFigures, Column, Point, Report, Sample
from roboc_keras.evaluation.search import Options, Search
from roboc_keras.evaluation.subject import Subject
from roboc_keras.inputs import checked, checked_images, class_count

_PROBED = 32
_SAMPLES = 12


@forward.true_float32()
def evaluate(
    classifier: keras.Model,
    images: Any,
    labels: Any,
    ball: Ball | Sequence[Ball],
    *,
    attacks: str | Attack | Sequence[str | Attack] = "default",
    seed: int = 0,
    batch_size: int | None = None,
    attack_certified: bool = False,
    check_range: bool = True,
    class_names: Sequence[str] | None = None,
    progress: bool = False,
    checkpoint_dir: str | Path | None = None,
) -> Report:
    """Bracket the accuracy of `classifier` when each image may move anywhere within `ball`.

    `images` are `(N, height, width, channels)`, floats in [0, 1] or uint8. `attacks` is "default",
    "autoattack", "paper", names such as "pgd20,square", or `Attack` objects. Certified examples are left
    alone unless `attack_certified`. With a `checkpoint_dir`, the same call made again repeats no finished
    attack. Several balls of one norm give the report of the largest, with a `curve` through all of them.

    By default the batch holds 64 images, or as many as fit in memory. With `check_range`, a classifier that
    does far better on another input range than [0, 1] is refused.
    """
    balls = _ascending(ball)
    suite = attacks.strip().lower() if isinstance(attacks, str) else None
    plans = [[] if suite in lists.SUITES else lists.listed(attacks, ball) for ball in balls]
    if suite == "paper" and len(balls) > 1:
        raise ValueError("The paper suite takes one epsilon. For a curve, use another suite.")
    require_count("seed", seed, least=0)
    images = checked_images(images, allow_uint8=True)
    threats.require_pixel_units(balls[-1], images.shape[1:])
    classifier = adapters.adapt(classifier, images.shape[1:])
    images, labels = checked(images, labels, classifier, allow_uint8=True)
    probe = as_pixels(images[np.linspace(0, len(images) - 1, min(len(images), _PROBED)).astype(int)])
    names = _names(classifier, class_names, class_count(classifier, images.shape[1:]))
    forward.agrees(classifier, probe)
    if check_range:
        adapters.require_input_range(classifier, images, labels)
    journal = Journal(checkpoint_dir, classifier.weights)
    started = journal.clock()
    subject = Subject(classifier, probe, batch_size, prune=suite in lists.SUITES)
    options = Options(seed, attack_certified, progress, journal)

    def search_in(ball: Ball) -> Search:
        return Search(subject, images, labels, ball, options)

    columns: tuple[Column, ...] = ()
    curve, search = [], None
    for ball, plan in zip(balls, plans, strict=True):
        search, smaller = search_in(ball), search
        if smaller is not None:
            search.inherit(smaller)
            del smaller
        if suite == "paper":
            columns = paper.columns(search, search_in)
        elif suite in lists.SUITES:
            (adaptive.default if suite == "default" else autoattack.autoattack)(search)
        for attack in plan:
            search.run(attack)
        report = _report(search, names, suite if suite in lists.SUITES else ",".join(a.name for a in plan))
        curve.append(Point(ball.epsilon, report.robust_accuracy, report.certified_accuracy))
    seconds = journal.clock() - started
    return dataclasses.replace(
        report, seconds=seconds, columns=columns, curve=tuple(curve if balls[1:] else ())
    )


def _ascending(ball: Ball | Sequence[Ball]) -> list[Ball]:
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


def _report(search: Search, names: tuple[str, ...], suite: str) -> Report:
    warnings = checks.warnings(search, names)
    labels, predictions = search.labels, search.finish()
    clean, robust = search.clean_predictions == labels, predictions == labels
    no_certificate = search.no_certificate
    if (search.certified & ~robust).any():
        no_certificate = "An attack broke a certified example."
    certified = None if no_certificate else search.certified
    stages = tuple(stage for _, stage in search.runs)
    return Report(
        clean_accuracy=float(clean.mean()),
        robust_accuracy=float(robust.mean()),
        certified_accuracy=None if certified is None else float(certified.mean()),
        examples=len(labels),
        norm=search.ball.name,
        epsilon=search.ball.epsilon,
        seed=int(search.options.seed),
        suite=suite,
        upper_bound=all(stage.uses_gradients for stage in stages),
        no_certificate=no_certificate,
        seconds=0.0,
        attacks=stages,
        warnings=warnings,
        ignored_classes=tuple(names[label] for label in checks.ignored_classes(search, len(names))),
        classes=_by_class(names, labels, clean, robust, certified),
        adversarial=search.adversarial,
        labels=labels,
        samples=tuple(
            Sample(
                index=int(index),
                clean=as_pixels(search.images[index]).copy(),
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
