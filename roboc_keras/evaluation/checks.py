"""Signs that a figure does not mean what it seems to, each put in plain words."""

import math
from collections import Counter
from collections.abc import Iterator

import numpy as np
import tensorflow as tf

from roboc_keras.attacks import losses
from roboc_keras.attacks.compiled import LogitsOf
from roboc_keras.attacks.examples import Examples, Rows
from roboc_keras.data import as_pixels
from roboc_keras.evaluation.model_under_test import DRAWS
from roboc_keras.evaluation.scoreboard import Scoreboard
from roboc_keras.per_example import flat

_PROBED = 32
_FEW = 20
"""Fewer images than this are too few to judge a classifier by."""
_MOST_NAMED = 10
_SATURATING_GAP = 17
"""From this logit gap on, float32 rounds the probability of the top class to 1."""
_VANISHING_GAP = 70
"""Near this one, the other probabilities underflow, and cross-entropy has no gradient left."""


def warnings(board: Scoreboard, names: tuple[str, ...]) -> tuple[str, ...]:
    """Call this before `board.settle`, while each example still has its worst image."""
    return (
        *_broken_certificates(board),
        *_poor_accuracy(board, len(names)),
        *_ignoring(board, names),
        *_thin_sample(board, len(names)),
        *_missing_gradients(board),
        *_randomness(board),
        *_bad_gradients(board),
        *_late_breaks(board),
        *_saturation(board),
        *_caveats(board, len(names)),
    )


def ignored_classes(board: Scoreboard, classes: int) -> np.ndarray:
    """The classes that are predicted at most a twentieth as often as they occur, and not by bad luck."""
    labels, predictions = board.labels, board.clean_predictions
    counts = np.bincount(labels, minlength=classes)
    predicted = np.bincount(predictions[predictions >= 0], minlength=classes)
    error = (np.count_nonzero(predictions != labels) + 1) / (len(labels) + 2)
    # Any classifier misses the one or two images of some class. That does not excuse a constant one.
    beyond_luck = (error**counts < 0.05) | _is_constant(board)
    return np.flatnonzero((counts > 0) & (predicted <= counts // 20) & beyond_luck)


def _is_constant(board: Scoreboard) -> bool:
    labels, predictions = board.labels, board.clean_predictions
    return bool(len(labels) >= _FEW and np.ptp(labels) and not np.ptp(predictions) and predictions[0] >= 0)


def _broken_certificates(board: Scoreboard) -> Iterator[str]:
    if broken := np.count_nonzero(board.proved & ~board.unbroken):
        yield (
            f"An attack broke {broken} certified examples, so the certificates are withdrawn. "
            "That is a bug in roboc_keras: please report it, with the model."
        )


def _poor_accuracy(board: Scoreboard, classes: int) -> Iterator[str]:
    labels, predictions = board.labels, board.clean_predictions
    accuracy = np.mean(predictions == labels)
    if undefined := np.count_nonzero(predictions < 0):
        yield f"The classifier returns NaN for {undefined} clean images. They count as wrong."
    chance = 1 / classes + 2 * math.sqrt((classes - 1) / len(labels)) / classes
    if len(labels) >= _FEW and accuracy <= chance:
        yield (
            f"Clean accuracy, {accuracy:.1%}, is no better than chance. The classifier may be untrained, "
            "expect another input range than [0, 1], or number its classes in another order."
        )
    if _is_constant(board):
        yield "The classifier gives every image the same class, so its robustness means nothing."


def _ignoring(board: Scoreboard, names: tuple[str, ...]) -> Iterator[str]:
    if ignored := [repr(names[label]) for label in ignored_classes(board, len(names))]:
        listed = ", ".join(ignored[:_MOST_NAMED]) + (", ..." if ignored[_MOST_NAMED:] else "")
        yield (
            f"The classifier ignores {len(ignored)} of its {len(names)} classes: it almost never "
            f"predicts {listed}. Judge it by the balanced figures, which are means over the classes."
        )


def _thin_sample(board: Scoreboard, classes: int) -> Iterator[str]:
    if (count := len(board.labels)) < _FEW:
        yield f"The figures rest on {count} image{'s' * (count > 1)}, too few to judge a classifier by."
    elif (present := len(np.unique(board.labels))) < classes:
        yield f"The images cover {present} of the {classes} classes, and say nothing of the rest."


def _missing_gradients(board: Scoreboard) -> Iterator[str]:
    if board.model.gradients == "none":
        yield (
            "The model gives no gradients, so only gradient-free attacks ran. They are weaker, and the true "
            "figure may be well below this one. Give a `surrogate`, such as the float model that this one "
            "was converted from, to transfer gradient attacks as well."
        )
    elif board.model.gradients == "surrogate":
        yield (
            "The model gives no gradients, so gradient attacks were transferred from the surrogate. Every "
            "image was judged on the model itself. The less alike the two are, the higher this figure errs."
        )


def _randomness(board: Scoreboard) -> Iterator[str]:
    if board.model.random:
        yield (
            "The classifier is random: two passes over the same images gave different logits, which masks "
            f"its gradients. The stages attack and score the mean of {DRAWS} passes. The headline is "
            "a single pass and varies from run to run; an attacker who may try again will do better."
        )


def _bad_gradients(board: Scoreboard) -> Iterator[str]:
    chosen = np.flatnonzero((board.clean_predictions == board.labels) & ~board.proved)[:_PROBED]
    if not len(chosen) or board.model.gradients != "own":
        return
    # The pass at the worst images finds the non-finite gradients that the attacks met before a resume.
    blind, _ = (
        board.model.compiled.map(
            _has_no_gradient, {"images": as_pixels(images[chosen]), "labels": np.int32(board.labels[chosen])}
        )["blind"]
        for images in (board.images, board.adversarial)
    )
    if blind.mean() >= 0.25:
        yield (
            f"The gradients are masked: a check of the clean images found none at {blind.sum()} of "
            f"{len(blind)}, as behind thresholded or quantised inputs. Only a gradient-free attack such as "
            "square can see through that, and an attack built for this model may well do better still."
        )
    if board.model.met_nonfinite_gradients:
        yield (
            "Some gradients hold NaN or infinite entries, as behind a square root or a logarithm of 0. The "
            "attacks followed the finite entries, so an attack built for this model may do better."
        )


def _has_no_gradient(logits_of: LogitsOf, rows: Rows) -> Rows:
    _, gradient, _ = losses.probe(logits_of, rows["images"], Examples(**rows), "margin")
    return {"blind": ~tf.reduce_any(tf.abs(flat(gradient)) > 0, axis=1)}


def _late_breaks(board: Scoreboard) -> Iterator[str]:
    """Unless gradients are masked, gradient ascent in the ball leaves little for other attacks to find."""
    if board.model.gradients != "own":
        return
    broken: Counter[tuple[str, str, float]] = Counter()
    ascended = False
    for attack, stage in board.attacks:
        if ascended and not attack.needs_gradients:
            broken[stage.name, "uses none", 0.01] += stage.broken
        elif ascended and attack.leaves_ball:
            broken[stage.name, "follows them from outside the ball", 0.05] += stage.broken
        # A step or two of ascent misses many breaks even with good gradients.
        ascended |= attack.ascent_steps >= 10
    for (name, manner, suspicious), count in broken.items():
        if count >= max(3, suspicious * len(board.labels)):
            yield (
                f"The gradients are masked: {name}, which {manner}, broke {count} examples "
                f"({100 * count / len(board.labels):.1f} points) that had withstood gradient ascent. "
                "Figures from gradient attacks flatter this classifier, and a longer search may find more."
                + (" The certified figure holds regardless." if board.proved.any() else "")
            )


def _saturation(board: Scoreboard) -> Iterator[str]:
    correct = board.clean_predictions == board.labels
    if not correct.any() or (gap := -np.median(board.clean_margins[correct])) < _SATURATING_GAP:
        return
    # Saturation matters where the classifier is far less robust than cross-entropy would make it look.
    broken = correct & ~board.unbroken
    if gap >= _VANISHING_GAP and broken.sum() > 0.5 * correct.sum():
        stage = max((stage for _, stage in board.attacks), key=lambda stage: stage.broken, default=None)
        yield (
            f"The logits are saturated (the median gap is {gap:.0f}), which masks the gradient of the usual "
            "cross-entropy: other tools' PGD may report robustness that is not there."
            + (f" Here {stage.name} broke {stage.broken} examples." if stage else "")
        )
    elif board.open.size and all(attack.saturates for attack, _ in board.attacks):
        yield (
            f"The logits are saturated (the median gap is {gap:.0f}), which masks the gradient of the "
            "cross-entropy that these attacks follow. The figure may be far too high: run the default suite."
        )


def _caveats(board: Scoreboard, classes: int) -> list[str]:
    """The first that an attack states: a suite would repeat it in every round."""
    return list(filter(None, (attack.caveat(classes) for attack, _ in board.attacks)))[:1]
