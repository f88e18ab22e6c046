"""Checks that our execution of a model gives Keras's answer, before anything is concluded from it."""

import contextlib
import threading
from collections.abc import Callable, Iterator
from typing import Any

import keras
import numpy as np
import tensorflow as tf
from scipy import special

from roboc_keras import network
from roboc_keras.data import as_pixels
from roboc_keras.forward.execution import execute, only_output
from roboc_keras.forward.memory import batch_size
from roboc_keras.forward.precision import true_float32
from roboc_keras.forward.rewrites import optimised
from roboc_keras.internals.keras import all_layers, attached_logits
from roboc_keras.network import graph
from roboc_keras.network.operations import BatchNorm, Opaque
from roboc_keras.state import restored

_PROBED = 8
_ROUNDS = 16
"""Passes per comparison. By chance, all of one set of 16 draws exceed all of another once in 3 · 10⁸."""
_LOCK = threading.RLock()


def agrees(classifier: keras.Model, images: Any, *, folded: bool = True) -> bool:
    """Whether our execution of `classifier` gives Keras's answer on up to 8 `images`, in [0, 1] or uint8.

    After a mismatch this stays False: everything calls the model itself, and `bounds.obstacle` says why.
    Bounds describe the layers as they stand, so they ask with `folded=False`.

    Raises ValueError if the model changes its weights when called, or if its answer for one image depends on
    the others in the batch. The model is left as it was, down to the state of its random layers.
    """
    probe = probe_of(classifier, images)
    with _eager_and_exclusive():
        if not classifier.built:
            classifier(probe, training=False)
        steps = network.read_logits(classifier)
        # Every other operation of ours works on each image alone, and assigns nothing.
        is_known = not any(isinstance(step.operation, Opaque | BatchNorm) for step in steps)
        with restored(classifier.non_trainable_variables if is_known else classifier.variables) as changed:
            outputs = classifier(probe, training=False)
        _refuse_changed_weights(classifier, changed)
        if not graph.is_whole(classifier):
            with restored(classifier.non_trainable_variables):
                ours = execute(
                    optimised(steps, "float32") if folded else steps, graph.as_input(classifier, probe)
                )
            if not _matches(classifier, ours, outputs):
                graph.keep_whole(classifier)
        misread = graph.is_misread(classifier)
        if misread or not is_known:
            with restored(classifier.non_trainable_variables):
                _refuse_dependence_on_batch(classifier, probe)
    return not misread


def reproduces(
    logits_of: Callable[[tf.Tensor], tf.Tensor], classifier: keras.Model, probe: tf.Tensor
) -> bool:
    """Whether a compiled form of `classifier` gives the logits of what Keras gives now."""
    with _eager_and_exclusive():
        with restored(classifier.non_trainable_variables):
            outputs = classifier(probe, training=False)
        with restored(classifier.non_trainable_variables):
            return _matches(classifier, logits_of(probe), outputs)


def probe_of(classifier: keras.Model, images: Any) -> tf.Tensor:
    """A few of `images`, spread evenly, as float32. There are two at least."""
    count = batch_size(classifier, tuple(images.shape[1:]), most=min(max(len(images), 2), _PROBED))
    rows = np.linspace(0, len(images) - 1, count).astype(int)
    with tf.init_scope():
        return tf.constant(as_pixels(np.stack([images[row] for row in rows])), tf.float32)


def generated_images(image_shape: tuple[int | None, ...]) -> np.ndarray:
    """Stand-ins for real images, from dark to bright. A free side is 64 pixels long."""
    shape = [64 if size is None else size for size in image_shape]
    noise = np.random.default_rng(0).random((4, *shape), np.float32)
    return np.stack([image**power for image, power in zip(noise, (1, 8, 0.25, 3), strict=True)])


@contextlib.contextmanager
def _eager_and_exclusive() -> Iterator[None]:
    """Run eagerly in true float32, one thread at a time, since each check resets the model's variables."""
    with _LOCK, tf.init_scope(), true_float32():
        yield


def _matches(classifier: keras.Model, ours: tf.Tensor, outputs: Any) -> bool:
    """Whether Keras's `outputs` are `ours`, or what a final softmax or sigmoid makes of them."""
    output = only_output(outputs)
    logits, expected, beneath = _array(ours), _array(output), _array(attached_logits(output))
    with np.errstate(all="ignore"):
        pairs = [
            (logits, beneath),
            (logits, expected),
            (special.log_softmax(logits, axis=-1), expected),
            (special.expit(logits), expected),
        ]
        if attached_logits(output) is output:  # Saturated probabilities show little.
            pairs.append((special.softmax(logits, axis=-1), expected))
        return any(
            found.shape == wanted.shape
            and (np.abs(found - wanted) <= _tolerance(classifier, wanted))[np.isfinite(wanted)].all()
            for found, wanted in pairs
        )


def _tolerance(classifier: keras.Model, values: np.ndarray) -> float:
    """Far above the rounding of a reordered sum, and far below the effect of a layer that acts otherwise."""
    values = values[np.isfinite(values)]
    if not values.size:
        return 0.0
    exact = all(layer.dtype_policy.name in ("float32", "float64") for layer in all_layers(classifier))
    largest = float(np.abs(values).max())
    return 1e-6 + (1e-3 * float(np.ptp(values)) + 1e-4 * largest if exact else 0.05 * largest)


def _array(values: Any) -> np.ndarray:
    return np.asarray(tf.cast(values, tf.float32))


def _refuse_changed_weights(classifier: keras.Model, changed: list[keras.Variable]) -> None:
    weights = set(map(id, classifier.weights)) if changed else set()
    if paths := [variable.path for variable in changed if id(variable) in weights]:
        raise ValueError(
            f"The model {classifier.name!r} changes its weight {paths[0]!r} with every batch, even at "
            "inference, so its answer for an image depends on the other images. Remove the `training=True` "
            "from the call of that layer, or of an earlier one: Keras keeps it for all later layers."
        )


def _refuse_dependence_on_batch(classifier: keras.Model, probe: tf.Tensor) -> None:
    """Classify low-contrast images alone, and again beside speckled ones that shift the batch's statistics.

    A random model differs between any two passes. So a difference counts only if it has the same sign between
    every pass alone and every pass in the mixed batch.
    """
    kept = 0.25 + 0.5 * np.asarray(probe)[: min(len(probe) // 2, 2)]
    speckled = np.float32(np.random.default_rng(0).random(kept.shape) < 0.1)
    batches = np.resize(kept, (2, *kept.shape[1:])), np.concatenate([speckled, kept])  # Never a lone image.
    draws: tuple[list[np.ndarray], ...] = ([], [])
    for _ in range(_ROUNDS):
        for answers, batch in zip(draws, batches, strict=True):
            output = only_output(classifier(tf.constant(batch), training=False))
            logits = _array(attached_logits(output))[-len(kept) :]
            answers.append(np.nan_to_num(logits, nan=1e30, posinf=1e30, neginf=-1e30))
        alone, joined = map(np.stack, draws)
        gap = np.maximum(alone.min(0) - joined.max(0), joined.min(0) - alone.max(0))
        if not (gap > _tolerance(classifier, alone)).reshape(len(kept), -1).any(axis=1).all():
            return
    raise ValueError(
        f"The answer of the model {classifier.name!r} for one image depends on the other images in its "
        "batch, so it has no accuracy of its own. Look for a statistic that is taken over the batch, or for "
        "BatchNormalization at or after a call with `training=True`."
    )
