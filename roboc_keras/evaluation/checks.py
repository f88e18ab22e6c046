"""Signs that a figure does not mean what it seems to, each put in plain words."""

import math
from collections import Counter
from collections.abc import Iterator

import numpy as np
import tensorflow as tf

from roboc_keras.attacks import APGD, FAB, PGD, CleverhansFGM, CleverhansPGD, Square, losses
from roboc_keras.attacks.compiled import LogitsOf
from roboc_keras.attacks.examples import Examples, Rows
from roboc_keras.data import as_pixels
from roboc_keras.evaluation.search import Search
from roboc_keras.evaluation.subject import DRAWS
from roboc_keras.per_example import flat

_PROBED = 32
_FEW = 20
"""Fewer images than this support no verdict."""
_MOST_NAMED = 10
_SATURATING_GAP = 17
"""From this logit gap on, float32 rounds the probability of the top class to 1."""
_VANISHING_GAP = 70
"""Near this one, the other probabilities underflow, and cross-entropy has no gradient left."""


def warnings(search: Search, names: tuple[str, ...]) -> tuple[str, ...]:
    """Call this before `search.finish`, while each example still has its worst point."""
    return (
        *_broken_certificates(search),
        *_poor_accuracy(search, len(names)),
        *_ignoring(search, names),
        *_thin_sample(search, len(names)),
        *_randomness(search),
        *_bad_gradients(search),
        *_late_breaks(search),
        *_saturation(search),
        *_substitution(search, len(names)),
    )


def ignored_classes(search: Search, classes: int) -> np.ndarray:
    """The classes that are predicted at most a twentieth as often as they occur, and not by bad luck."""
    labels, predictions = search.labels, search.clean_predictions
    counts = np.bincount(labels, minlength=classes)
    predicted = np.bincount(predictions[predictions >= 0], minlength=classes)
    error = (np.count_nonzero(predictions != labels) + 1) / (len(labels) + 2)
    # Any classifier misses the one or two images of some class. One that has a single answer has no excuse.
    beyond_luck = (error**counts < 0.05) | _is_constant(search)
    return np.flatnonzero((counts > 0) & (predicted <= counts // 20) & beyond_luck)


def _is_constant(search: Search) -> bool:
    labels, predictions = search.labels, search.clean_predictions
    return bool(len(labels) >= _FEW and np.ptp(labels) and not np.ptp(predictions) and predictions[0] >= 0)


def _broken_certificates(search: Search) -> Iterator[str]:
    if broken := np.count_nonzero(search.certified & ~search.standing):
        yield (
            f"An attack broke {broken} certified examples, so the certificates are withdrawn. "
            "That is a bug in roboc_keras: please report it, with the model."
        )


def _poor_accuracy(search: Search, classes: int) -> Iterator[str]:
    labels, predictions = search.labels, search.clean_predictions
    accuracy = np.mean(predictions == labels)
    if undefined := np.count_nonzero(predictions < 0):
        yield f"The classifier returns NaN for {undefined} clean images. They count as wrong."
    chance = 1 / classes + 2 * math.sqrt((classes - 1) / len(labels)) / classes
    if len(labels) >= _FEW and accuracy <= chance:
        yield (
            f"Clean accuracy, {accuracy:.1%}, is no better than chance. The classifier may be untrained, "
            "expect another input range than [0, 1], or number its classes in another order."
        )
    if _is_constant(search):
        yield "The classifier gives every image the same class, so whatever robustness it shows is empty."


def _ignoring(search: Search, names: tuple[str, ...]) -> Iterator[str]:
    if ignored := [repr(names[label]) for label in ignored_classes(search, len(names))]:
        listed = ", ".join(ignored[:_MOST_NAMED]) + (", ..." if ignored[_MOST_NAMED:] else "")
        yield (
            f"The classifier ignores {len(ignored)} of its {len(names)} classes: it as good as never "
            f"predicts {listed}. Judge it by the balanced figures, which are means over the classes."
        )


def _thin_sample(search: Search, classes: int) -> Iterator[str]:
    if (count := len(search.labels)) < _FEW:
        yield f"The figures rest on {count} image{'s' * (count > 1)}, too few to judge a classifier by."
    elif (present := len(np.unique(search.labels))) < classes:
        yield f"The images cover {present} of the {classes} classes, and say nothing of the rest."


def _randomness(search: Search) -> Iterator[str]:
    if search.subject.random:
        yield (
            "The classifier is random: two passes over the same images gave different logits, which masks "
            f"its gradients. The stages attack and score the mean of {DRAWS} passes. The headline is "
            "a single pass and varies from run to run; an attacker who may try again will do better."
        )


def _bad_gradients(search: Search) -> Iterator[str]:
    chosen = np.flatnonzero((search.clean_predictions == search.labels) & ~search.certified)[:_PROBED]
    if not len(chosen):
        return
    # The worst points stand in for the attacks' own passes, which a resumed evaluation does not repeat.
    blind, _ = (
        search.subject.victim.map(
            _has_no_gradient, {"images": as_pixels(images[chosen]), "labels": np.int32(search.labels[chosen])}
        )["blind"]
        for images in (search.images, search.adversarial)
    )
    if blind.mean() >= 0.25:
        yield (
            f"The gradients are masked: a check of the clean images found none at {blind.sum()} of "
            f"{len(blind)}, as behind thresholded or quantised inputs. Only a gradient-free attack such as "
            "square can see through that, and an attack built for this model may well do better still."
        )
    if search.subject.met_nonfinite_gradients:
        yield (
            "Some gradients hold NaN or infinite entries, as behind a square root or a logarithm of 0. The "
            "attacks followed the finite entries, so an attack built for this model may do better."
        )


def _has_no_gradient(logits_of: LogitsOf, rows: Rows) -> Rows:
    _, gradient, _ = losses.probe(logits_of, rows["images"], Examples(**rows), "margin")
    return {"blind": ~tf.reduce_any(tf.abs(flat(gradient)) > 0, axis=1)}


def _late_breaks(search: Search) -> Iterator[str]:
    """With honest gradients, climbing them inside the ball leaves little for any other search to find."""
    broken: Counter[tuple[str, str, float]] = Counter()
    climbed = False
    for attack, stage in search.runs:
        if climbed and isinstance(attack, Square):
            broken[stage.name, "uses none", 0.01] += stage.broken
        elif climbed and isinstance(attack, FAB):
            broken[stage.name, "follows them from outside the ball", 0.05] += stage.broken
        # To beat a step or two shows nothing.
        climbed |= isinstance(attack, PGD | APGD | CleverhansPGD) and attack.steps >= 10
    for (name, manner, suspicious), count in broken.items():
        if count >= max(3, suspicious * len(search.labels)):
            yield (
                f"The gradients are masked: {name}, which {manner}, broke {count} examples "
                f"({100 * count / len(search.labels):.1f} points) that had withstood gradient ascent. "
                "Figures from PGD and its kin flatter this classifier, and a longer search may find more."
                + (" The certified figure holds regardless." if search.certified.any() else "")
            )


def _saturation(search: Search) -> Iterator[str]:
    correct = search.clean_predictions == search.labels
    if not correct.any() or (gap := -np.median(search.clean_margins[correct])) < _SATURATING_GAP:
        return
    # Saturation matters where the classifier is far less robust than cross-entropy would make it look.
    fallen = correct & ~search.standing
    if gap >= _VANISHING_GAP and fallen.sum() > 0.5 * correct.sum():
        stage = max((stage for _, stage in search.runs), key=lambda stage: stage.broken, default=None)
        yield (
            f"The logits are saturated (the median gap is {gap:.0f}), which masks the gradient of the usual "
            "cross-entropy: other tools' PGD may report robustness that is not there."
            + (f" Here {stage.name} broke {stage.broken} examples." if stage else "")
        )
    elif search.open.size and all(_saturates(attack) for attack, _ in search.runs):
        yield (
            f"The logits are saturated (the median gap is {gap:.0f}), which masks the gradient of the "
            "cross-entropy that these attacks follow. The figure may be far too high: run the default suite."
        )


def _saturates(attack: object) -> bool:
    return getattr(attack, "loss", None) == "plain_ce" or isinstance(attack, CleverhansFGM | CleverhansPGD)


def _substitution(search: Search, classes: int) -> Iterator[str]:
    for attack, stage in search.runs:
        needed = 4 if getattr(attack, "targets", 0) else 3
        if getattr(attack, "loss", None) == "dlr" and classes < needed:
            yield (
                f"The DLR loss of {stage.name} needs {needed} classes and the classifier has {classes}, "
                "so the plain margin took its place."
            )
            return
