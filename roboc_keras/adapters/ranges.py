"""Finding out that a model expects other pixel values than [0, 1]."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import keras
import numpy as np
import tensorflow as tf

from roboc_keras import forward, inputs, provenance
from roboc_keras.adapters.any_model import adapt
from roboc_keras.adapters.bridge import stated_conversion, surrogate_of
from roboc_keras.adapters.outputs import gives_probabilities
from roboc_keras.data import as_pixels
from roboc_keras.data.sampling import even_sample
from roboc_keras.heads.preprocessing import conversion
from roboc_keras.state import restored

Candidate = tuple[float, float] | str
Scores = Callable[[np.ndarray, Candidate | None], np.ndarray]
"""The scores of some rows of the images, with another `preprocess` or as the classifier stands."""
Finding = tuple[Candidate, str]
"""A better `preprocess`, and the evidence for it."""

_FEWEST_IMAGES, _MOST_IMAGES, _MOST_VALUES = 64, 512, 2**23
_MOST_CHANNELS = 16
_SECOND_LOOK = 4
"""A gain that is too small to tell from chance is measured again on this many times the images."""
_EVIDENCE_FOR_LARGE_GAIN = 2.5
"""In standard errors. Seven images that turn right, with none that turns wrong, are just enough."""
_SMALL_GAIN, _EVIDENCE_FOR_SMALL_GAIN = 0.02, 4.0


def require_input_range(classifier: Any, images: Any, labels: Any = None) -> None:
    """Raise ValueError, naming the `preprocess` that works, if `classifier` does better on another range.

    `images` are in [0, 1], or uint8. All classes count alike. Without `labels`, only a model that hardly
    responds to [0, 1] is found out. Not checked: a model that is untrained, that has a provenance, or that
    was adapted with `preprocess=(0, 1)`. A surrogate is checked too.
    """
    if labels is None:
        images = inputs.checked_images(images, allow_uint8=True)
    else:
        images, labels = inputs.checked(images, labels, allow_uint8=True)
    classifier = adapt(classifier, images.shape[1:])
    if found := _better_range(classifier, images, labels):
        candidate, evidence = found
        flag = _as_flag(candidate)
        raise ValueError(
            f"The model expects another input range: {evidence}. Pass --preprocess={flag}, or in Python use "
            f"rk.adapt(model, preprocess={candidate!r}). If you know the conversion that it was trained "
            "with, give that. To insist on [0, 1], pass --preprocess=0,1."
        )
    surrogate = surrogate_of(classifier)
    if surrogate is not None and (found := _better_range(surrogate, images, labels)):
        raise ValueError(
            f"The surrogate expects another input range than the model: {found[1]}. "
            f"Give it as rk.adapt(surrogate, preprocess={found[0]!r})."
        )


def _better_range(classifier: keras.Model, images: np.ndarray, labels: np.ndarray | None) -> Finding | None:
    stated = stated_conversion(classifier, images.shape[-1])
    is_known_to_be_right = stated == (False, 1, 0) if stated else provenance.of(classifier)
    if is_known_to_be_right or _is_untrained(classifier):
        return None
    forward.agrees(classifier, images)
    count = min(max(_MOST_VALUES // images[0].size, _FEWEST_IMAGES), _MOST_IMAGES)

    def scores(rows: np.ndarray, candidate: Candidate | None) -> np.ndarray:
        return _scores(classifier, images, rows, stated, candidate)

    if labels is None:
        rows = _sample(np.zeros(len(images), int), count)
        return None if stated else _more_responsive(classifier, images.shape[1:], rows, scores)
    candidates = _candidates(as_pixels(images[_sample(labels, count)]), with_unit_range=bool(stated))
    return _more_accurate(scores, candidates, labels, count)


def _is_untrained(classifier: keras.Model) -> bool:
    """Whether all biases are still zero. Such a model is right only by luck, whatever the range."""
    offsets = [weight for weight in classifier.weights if weight.name in ("bias", "beta", "moving_mean")]
    return bool(offsets) and not any(weight.numpy().any() for weight in offsets)


def _sample(labels: np.ndarray, count: int) -> np.ndarray:
    """Rows taken from each class in turn, so that rare classes are all there."""
    shuffled = np.random.default_rng(0).permutation(len(labels))
    return np.sort(shuffled[even_sample(labels[shuffled], count)])


def _candidates(pixels: np.ndarray, with_unit_range: bool) -> list[Candidate]:
    """The usual conventions, commonest first. The last ones standardise by the data's own statistics."""
    candidates: list[Candidate] = [(0, 1)] if with_unit_range else []
    candidates += [(0, 255), (-1, 1), (-0.5, 0.5)]
    candidates += ["imagenet", "caffe"] if pixels.shape[-1] == 3 else []
    by_channel = pixels.ndim > 2 and 1 < pixels.shape[-1] <= _MOST_CHANNELS
    for channels in (1, pixels.shape[-1]) if by_channel else (1,):
        values = pixels.reshape(-1, channels)
        statistics = values.mean(axis=0, dtype=float), values.std(axis=0, dtype=float) + 1e-3
        mean, deviation = (",".join(f"{value:.3g}" for value in each) for each in statistics)
        candidates.append(f"mean={mean},std={deviation}")
    return candidates


def _scores(
    classifier: keras.Model, images: np.ndarray, rows: np.ndarray, stated: Any, candidate: Candidate | None
) -> np.ndarray:
    size, scores = forward.batch_size(classifier, images.shape[1:]), []
    with forward.true_float32(), restored(classifier.non_trainable_variables):
        for start in range(0, len(rows), size):
            batch = as_pixels(images[rows[start : start + size]])
            batch = batch if candidate is None else _converted(batch, candidate, stated)
            paired = np.resize(batch, (max(len(batch), 2), *batch.shape[1:]))  # A lone image is far slower.
            outputs = classifier(tf.constant(paired, tf.float32), training=False)
            scores.append(tf.cast(outputs, tf.float32)[: len(batch)])
    return np.concatenate(scores)


def _converted(pixels: np.ndarray, candidate: Candidate, stated: Any) -> np.ndarray:
    """`pixels` converted by `candidate`, with the classifier's own `stated` conversion undone beforehand."""
    reverse, scale, offset = conversion(candidate, pixels.shape[-1])
    wanted = (pixels[..., ::-1] if reverse else pixels) * scale + offset
    reverse, scale, offset = stated or (False, 1, 0)
    undone = (wanted - np.ravel(offset)) / np.ravel(scale)
    return undone[..., ::-1] if reverse else undone


class _Comparison(NamedTuple):
    """Mean accuracies over the classes, as the classifier stands and with a candidate, on the same images."""

    before: float
    after: float
    evidence: float
    """The gain in standard errors."""


def _more_accurate(
    scores: Scores, candidates: list[Candidate], labels: np.ndarray, count: int
) -> Finding | None:
    """The candidate that raises the mean accuracy over the classes by more than chance explains, if any."""
    rows, classes = _sample(labels, count), len(np.unique(labels))
    # On a single class, a model that gives every image that class would look best.
    if classes < 2:
        return None

    def hits(rows: np.ndarray, candidate: Candidate | None) -> np.ndarray:
        try:
            return scores(rows, candidate).argmax(axis=1) == labels[rows]
        except Exception:
            if candidate is None:
                raise
            return np.zeros(len(rows), bool)  # The model refuses inputs outside its range.

    right = hits(rows, None)
    if _compared(right, right, labels[rows]).before + _SMALL_GAIN > 1:
        return None
    results = [_compared(right, hits(rows, candidate), labels[rows]) for candidate in candidates]
    # Of the ranges that do about equally well, the commonest is the likeliest.
    top = max(result.after for result in results)
    slack = min(max(top - results[0].before, 0) / 4, 0.03)
    (candidate, result), *rivals = (
        pair for pair in zip(candidates, results, strict=True) if pair[1].after >= top - slack
    )
    others = " or ".join(_as_flag(rival) for rival, _ in rivals)
    if result.after < 1 / classes + 0.2 * (1 - 1 / classes):  # It is hardly better than guessing.
        return None
    large_gain = min(max((1 - result.before) / 2, 0.03), 0.1)
    if top - result.before < large_gain or result.evidence < _EVIDENCE_FOR_LARGE_GAIN:
        if 1 < result.evidence < _EVIDENCE_FOR_SMALL_GAIN and len(labels) > count:
            rows = _sample(labels, _SECOND_LOOK * count)
            result = _compared(hits(rows, None), hits(rows, candidate), labels[rows])
        if result.after - result.before < _SMALL_GAIN or result.evidence < _EVIDENCE_FOR_SMALL_GAIN:
            return None
    return candidate, (
        f"its mean accuracy over the classes is {result.before:.1%} as it stands, and {result.after:.1%} "
        "with the pixels converted" + (f" (about as much with {others})" if others else "")
    )


def _as_flag(candidate: Candidate) -> str:
    return candidate if isinstance(candidate, str) else f"{candidate[0]:g},{candidate[1]:g}"


def _compared(before: np.ndarray, after: np.ndarray, labels: np.ndarray) -> _Comparison:
    _, classes, counts = np.unique(labels, return_inverse=True, return_counts=True)
    weights, change = 1 / (len(counts) * counts[classes]), after.astype(int) - before
    evidence = max(part.sum() / (math.hypot(*part) or 1) for part in (change, weights * change))
    return _Comparison(weights @ before, weights @ after, evidence)


def _more_responsive(
    classifier: keras.Model, image_shape: tuple[int, ...], rows: np.ndarray, scores: Scores
) -> Finding | None:
    """The test without labels: a model for 0 to 255 sees every image in [0, 1] as nearly black."""
    present = scores(rows, None)
    are_probabilities = gives_probabilities(classifier, image_shape)

    def spread(values: np.ndarray) -> float:
        logits = np.log(np.maximum(values, 1e-30)) if are_probabilities else values
        return float((logits - logits.mean(axis=1, keepdims=True)).std(axis=0).mean())

    if len(present) < 16 or spread(present) > 0.1:
        return None
    as_bytes = scores(rows, (0, 255))
    classes = as_bytes.argmax(axis=1)
    if spread(as_bytes) < 1 or not np.ptp(classes) or np.mean(classes == present.argmax(axis=1)) > 0.8:
        return None
    return (0, 255), "it gives all images nearly the same scores in [0, 1], and tells them apart in [0, 255]"
