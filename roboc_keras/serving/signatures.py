"""The functions that an exported classifier offers."""

from collections.abc import Callable
from typing import Any

import keras
import tensorflow as tf

from roboc_keras import bounds, provenance
from roboc_keras.adapters.outputs import gives_probabilities
from roboc_keras.binary import log_odds
from roboc_keras.data.sketch import Sketch
from roboc_keras.forward import Function
from roboc_keras.forward.running import frozen_logits, live_logits
from roboc_keras.heads import class_names
from roboc_keras.per_example import in_range
from roboc_keras.serving.decoding import decode_batch

Outputs = dict[str, tf.Tensor]
_MOST_FROZEN_WEIGHTS = 2**26
"""Frozen weights lie in the graph, whose file cannot pass 2 GiB."""


def signatures(classifier: keras.Model, image_shape: tuple[Any, ...]) -> dict[str, Any]:
    """Concrete functions by name. `image_shape` is `(H, W, C)`, with None for a free side."""
    pixels = tf.TensorSpec((None, *image_shape), tf.float32, "images")
    # Traced once, so that the signatures share one copy of the network.
    logits_of = _traced(_fastest(classifier, image_shape), pixels)
    shape = logits_of.structured_outputs.shape if tf.is_tensor(logits_of.structured_outputs) else None
    if shape is None or shape.rank != 2 or (shape[1] or 0) < 2:
        raise ValueError(
            f"A classifier must return one logit per class, `(batch, classes)`, but got {shape}."
        )
    names = class_names(classifier) or [str(index) for index in range(shape[1])]
    record = provenance.of(classifier) or provenance.Provenance()
    white = Sketch.from_json(record.sketch).max_value if record.sketch else None
    probabilities_of = calibrated(classifier, logits_of, image_shape, record.temperature)

    def predict(images: tf.Tensor) -> Outputs:
        scores = logits_of(images)
        classes = tf.gather(tf.constant(names), tf.argmax(scores, axis=-1))
        return {"logits": scores, "probabilities": probabilities_of(scores), "classes": classes}

    def predict_files(files: tf.Tensor) -> Outputs:
        return predict(decode_batch(files, image_shape, white))

    def certify(images: tf.Tensor, epsilon: tf.Tensor) -> Outputs:
        outputs = predict(images)
        predicted = tf.argmax(outputs["logits"], axis=-1)
        return outputs | {"certified": bounds.certified(classifier, images, predicted, epsilon)}

    offered = {"serving_default": _traced(predict, pixels)}
    if None not in image_shape and image_shape[2] in (1, 3):
        # TensorFlow Serving's REST API takes base64 for inputs whose names end in `_bytes`.
        offered["serving_bytes"] = _traced(predict_files, tf.TensorSpec((None,), tf.string, "image_bytes"))
    if bounds.obstacle(classifier) is None:
        one_or_each = tf.TensorSpec(None, tf.float32, "epsilon")
        offered["serving_certified"] = _traced(certify, pixels, one_or_each)
    return offered


def calibrated(
    classifier: keras.Model, logits_of: Function, image_shape: tuple[Any, ...], temperature: float
) -> Function:
    """From the served logits to probabilities. Scores that are probabilities get no second softmax."""
    if not gives_probabilities(classifier, image_shape, scores_of=logits_of):
        return lambda logits: tf.nn.softmax(logits / temperature)
    if temperature == 1:
        return tf.identity
    # A temperature is fitted on the logits that attacks see, which lie beneath a sigmoid.
    return lambda sigmoids: tf.nn.softmax(log_odds(sigmoids) / temperature)


def _fastest(classifier: keras.Model, image_shape: tuple[Any, ...]) -> Function:
    if classifier.count_params() > _MOST_FROZEN_WEIGHTS:
        return live_logits(classifier)
    pruned = classifier if None in image_shape else bounds.without_dead_units(classifier, image_shape)
    if pruned is classifier:
        return frozen_logits(classifier)
    narrow, whole = (frozen_logits(model, in_branch=True) for model in (pruned, classifier))
    # The units are proved dead for pixels in [0, 1] alone.
    return lambda images: tf.cond(
        tf.reduce_all(in_range(images)), lambda: narrow(images), lambda: whole(images)
    )


def _traced(function: Callable[..., Any], *inputs: tf.TensorSpec) -> Any:
    return tf.function(function, autograph=False).get_concrete_function(*inputs)
