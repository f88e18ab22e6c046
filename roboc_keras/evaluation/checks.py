"""Signs that a figure does not mean what it seems to, each put in plain words."""

import math
from collections import Counter
from collections.abc import Iterator

import numpy as np
import tensorflow as tf

from roboc_keras.attacks import APGD, FAB, PGD, CleverhansFGM, CleverhansPGD, Square, losses
from roboc_keras.attacks.victim import LogitsOf, Rows
from roboc_keras.data import as_pixels
from roboc_keras.evaluation.search import Search
from roboc_keras.evaluation.subject import DRAWS
from roboc_keras.per_example import flat

_PROBED = 128
_SATURATING_GAP = 17
"""From this logit gap on, float32 rounds the probability of the top class to 1."""
_VANISHING_GAP = 70
"""Near this one, the other probabilities underflow, and cross-entropy has no gradient left."""


def warnings(search: Search, classes: int) -> tuple[str, ...]:
    return (
        *_broken_certificates(search),
        *_poor_accuracy(search, classes),
        *_randomness(search),
        *_zero_gradients(search),
        *_late_breaks(search),
        *_saturation(search),
        *_substitution(search, classes),
    )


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
    if accuracy < 0.75 and (better := _better_range(search)):
        yield (
            f"The classifier seems to expect another input range: it scores {accuracy:.1%} on images in "
            f"[0, 1], but {better}. Put that conversion inside the model, so that epsilon is in pixel units."
        )
    elif len(labels) >= 20 and accuracy <= 1 / classes + 2 * math.sqrt((classes - 1) / len(labels)) / classes:
        yield (
            f"Clean accuracy, {accuracy:.1%}, is no better than chance. The classifier may be untrained, "
            "expect another input range than [0, 1], or number its classes in another order."
        )
    if len(labels) >= 20 and np.ptp(labels) and not np.ptp(predictions) and not undefined:
        yield "The classifier gives every image the same class, so whatever robustness it shows is empty."


def _better_range(search: Search) -> str | None:
    """The usual input range on which the classifier does clearly better, if there is one."""
    chosen = np.unique(np.linspace(0, len(search.labels) - 1, _PROBED).astype(int))
    images, labels = as_pixels(search.images[chosen]), search.labels[chosen]
    mean, deviation = images.mean(axis=(0, 1, 2)), images.std(axis=(0, 1, 2)) + 1e-6
    ranges = {
        "in [0, 255]": images * 255,
        "in [-1, 1]": images * 2 - 1,
        "standardised by channel": (images - mean) / deviation,
        "in [0, 255], as BGR less its mean": (images - mean)[..., ::-1] * 255,
    }
    scores = {
        name: np.mean(search.subject.predict(converted) == labels)
        for name, converted in ranges.items()
        if "BGR" not in name or images.shape[-1] == 3
    }
    best = max(scores, key=scores.__getitem__)
    gain = scores[best] - np.mean(search.clean_predictions[chosen] == labels)
    return f"{scores[best]:.1%} on images {best}" if gain > 1.5 / math.sqrt(len(chosen)) else None


def _randomness(search: Search) -> Iterator[str]:
    if search.subject.random:
        yield (
            "The classifier is random: two passes over the same images gave different logits, which masks "
            f"its gradients. The stages attack and score the mean of {DRAWS} passes. The headline is "
            "a single pass and varies from run to run; an attacker who may try again will do better."
        )


def _zero_gradients(search: Search) -> Iterator[str]:
    chosen = np.flatnonzero((search.clean_predictions == search.labels) & ~search.certified)[:32]
    if not len(chosen):
        return
    rows = {"images": as_pixels(search.images[chosen]), "labels": search.labels[chosen].astype(np.int32)}
    blind = search.subject.victim.map(_has_no_gradient, rows)["blind"]
    if blind.mean() >= 0.25:
        yield (
            f"The gradients are masked: a check of the clean images found none at {blind.sum()} of "
            f"{len(blind)}, as behind thresholded or quantised inputs. Only a gradient-free attack such as "
            "square can see through that, and an attack built for this model may well do better still."
        )


def _has_no_gradient(logits_of: LogitsOf, rows: Rows) -> Rows:
    _, gradient, _ = losses.probe(logits_of, rows["images"], rows, "margin")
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
