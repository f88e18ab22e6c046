"""Finding out that a model expects other pixel values than [0, 1]."""

import functools
import math
from collections.abc import Callable
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from roboc_keras import forward, inputs, provenance
from roboc_keras.adapters.keras_models import PREPROCESS_LAYER, adapt
from roboc_keras.adapters.outputs import gives_probabilities
from roboc_keras.data import as_pixels
from roboc_keras.heads.preprocessing import conversion
from roboc_keras.state import restored

Candidate = tuple[float, float] | str
Scores = Callable[[Candidate], np.ndarray]

_MOST_IMAGES, _FEWEST_IMAGES, _MOST_VALUES = 512, 64, 2**23
_LEAST_EVIDENCE = 2.5
"""In standard errors. Seven images that turn right, with none that turns wrong, are just enough."""


def require_input_range(classifier: keras.Model, images: Any, labels: Any = None) -> None:
    """Raise ValueError, naming the `preprocess` that works, if `classifier` does far better on another range.

    `images` are in [0, 1], or uint8. All classes count alike. Without `labels`, only a model that hardly
    responds to [0, 1] is found out. Not checked: a model that is untrained, that has a provenance, or that
    was adapted with `preprocess=(0, 1)`.
    """
    if labels is None:
        images = inputs.checked_images(images, allow_uint8=True)
    else:
        images, labels = inputs.checked(images, labels, allow_uint8=True)
    classifier = adapt(classifier, images.shape[1:])
    given = next(
        (layer for layer in getattr(classifier, "layers", ()) if layer.name == PREPROCESS_LAYER), None
    )
    is_vouched_for = (given.scale, given.offset) == (1, 0) if given else provenance.of(classifier)
    if is_vouched_for or _is_untrained(classifier):
        return
    forward.agrees(classifier, images)
    rows = _sample(np.zeros(len(images), int) if labels is None else labels, images[0].size)
    pixels = as_pixels(images[rows])
    # Another `preprocess` would take the place of the given one.
    bare = keras.Model(given.output, classifier.outputs[0]) if given else classifier
    scores = functools.partial(_scores, bare, pixels)
    present = _scores(classifier, pixels, (0, 1))
    if labels is None:
        found = None if given else _livelier(classifier, pixels.shape[1:], present, scores)
    else:
        found = _more_accurate(present, scores, _candidates(pixels, plain=bool(given)), labels[rows])
    if found:
        candidate, evidence = found
        flag = candidate if isinstance(candidate, str) else f"{candidate[0]:g},{candidate[1]:g}"
        raise ValueError(
            f"The model expects another input range: {evidence}. Pass --preprocess={flag}, or in Python use "
            f"rk.adapt(model, preprocess={candidate!r}). To insist on [0, 1], pass --preprocess=0,1."
        )


def _is_untrained(classifier: keras.Model) -> bool:
    """Keras starts every offset at zero. What such a model gets right, on any range, is luck."""
    offsets = [weight for weight in classifier.weights if weight.name in ("bias", "beta", "moving_mean")]
    return bool(offsets) and not any(weight.numpy().any() for weight in offsets)


def _sample(labels: np.ndarray, values: int) -> np.ndarray:
    """Rows taken from each class in turn, so that rare classes are all there."""
    order = np.random.default_rng(0).permutation(len(labels))
    order = order[np.argsort(labels[order], kind="stable")]
    turn = np.arange(len(order)) - np.searchsorted(labels[order], labels[order])
    count = min(max(_MOST_VALUES // values, _FEWEST_IMAGES), _MOST_IMAGES)
    return np.sort(order[np.argsort(turn, kind="stable")[:count]])


def _candidates(pixels: np.ndarray, plain: bool) -> list[Candidate]:
    """The usual conventions, commonest first. The last is standardisation by the data's own statistics."""
    mean, deviation = float(pixels.mean()), float(pixels.std()) + 1e-3
    candidates: list[Candidate] = [(0, 1)] if plain else []
    candidates += [(0, 255), (-1, 1), (-0.5, 0.5)]
    candidates += ["imagenet", "caffe"] if pixels.shape[-1] == 3 else []
    return [*candidates, (round(-mean / deviation, 2), round((1 - mean) / deviation, 2))]


def _scores(model: keras.Model, pixels: np.ndarray, candidate: Candidate) -> np.ndarray:
    reverse, scale, offset = conversion(candidate, pixels.shape[-1])
    ordered, size = pixels[..., ::-1] if reverse else pixels, forward.batch_size(model, pixels.shape[1:])
    scores = []
    with forward.true_float32(), restored(model.non_trainable_variables):
        for start in range(0, len(pixels), size):
            batch = ordered[start : start + size] * scale + offset
            paired = np.resize(batch, (max(len(batch), 2), *batch.shape[1:]))  # A lone image is far slower.
            outputs = model(tf.constant(paired, tf.float32), training=False)
            scores.append(tf.cast(outputs, tf.float32)[: len(batch)])
    return np.concatenate(scores)


def _more_accurate(
    present: np.ndarray, scores: Scores, candidates: list[Candidate], labels: np.ndarray
) -> tuple[Candidate, str] | None:
    _, classes, counts = np.unique(labels, return_inverse=True, return_counts=True)
    weights = 1 / (len(counts) * counts[classes])
    right = present.argmax(axis=1) == labels
    accuracy = weights @ right
    least_gain = min(max((1 - accuracy) / 2, 0.03), 0.1)
    # On a single class, a model that gives every image that class would look best.
    if len(counts) < 2 or accuracy + least_gain > 1:
        return None
    hits = [scores(candidate).argmax(axis=1) == labels for candidate in candidates]
    accuracies = np.array(hits) @ weights
    # Of the ranges that do about equally well, the commonest is the likeliest.
    best = int(np.argmax(accuracies >= accuracies.max() - min(max(accuracies.max() - accuracy, 0) / 4, 0.03)))
    change = hits[best].astype(int) - right
    evidence = max(part.sum() / (math.hypot(*part) or 1) for part in (change, weights * change))
    chance = 1 / len(counts)
    works = accuracies[best] >= chance + 0.2 * (1 - chance)
    if not works or accuracies.max() - accuracy < least_gain or evidence < _LEAST_EVIDENCE:
        return None
    return candidates[best], (
        f"its mean accuracy over the classes is {accuracy:.1%} as it stands, and {accuracies[best]:.1%} with "
        "the pixels converted"
    )


def _livelier(
    classifier: keras.Model, image_shape: tuple[int, ...], present: np.ndarray, scores: Scores
) -> tuple[Candidate, str] | None:
    are_probabilities = gives_probabilities(classifier, image_shape)

    def spread(values: np.ndarray) -> float:
        logits = np.log(np.maximum(values, 1e-30)) if are_probabilities else values
        return float((logits - logits.mean(axis=1, keepdims=True)).std(axis=0).mean())

    if len(present) < 16 or spread(present) > 0.1:
        return None
    wide = scores((0, 255))
    classes = wide.argmax(axis=1)
    if spread(wide) < 1 or not np.ptp(classes) or np.mean(classes == present.argmax(axis=1)) > 0.8:
        return None
    return (0, 255), "it gives all images nearly the same scores in [0, 1], and tells them apart in [0, 255]"
