"""Recognises the softmax, log-softmax or sigmoid that ends a classifier, here called its *squash*.

It may show in the model's layers, in its steps or, where Keras runs code that we cannot read, only in the
TensorFlow graph that is being traced.
"""

from typing import Any

import keras
import tensorflow as tf
from keras import activations, layers

from roboc_keras.binary import TwoClasses, log_odds
from roboc_keras.network import graph
from roboc_keras.network import operations as ops
from roboc_keras.network.steps import Step

_SQUASHES = (activations.softmax, activations.log_softmax, activations.sigmoid)
_SQUASH_TYPES = {"Softmax": "softmax", "LogSoftmax": "log_softmax", "Sigmoid": "sigmoid"}
_NEUTRAL_TYPES = ("Cast", "Dropout", "Flatten", "GlobalAveragePooling2D", "Identity", "Reshape", "Squeeze")


def final_squash(model: keras.Model) -> str | None:
    """Whether a model with a graph ends in "softmax", "log_softmax" or "sigmoid", in whatever layer."""
    for call in _last_calls(model):
        if isinstance(call.layer, TwoClasses):
            break
        if squash := final_squash(call.layer) if graph.has_graph(call.layer) else _squash_of(call.layer):
            return squash
    return None


def scoring_call(model: keras.Model) -> graph.Call:
    """The last call of a model with a graph that does more than squash or reshape the scores."""
    return _last_calls(model)[-1]


def is_linear_or_squashed(layer: keras.Layer) -> bool:
    """Whether the `activation` of `layer` leaves the order of the classes as it is."""
    return layer.activation in (activations.linear, *_SQUASHES)


def without_softmax(steps: list[Step]) -> list[Step]:
    return steps[:-1] if steps and isinstance(steps[-1].operation, ops.Softmax) else steps


def ends_in_sigmoid(steps: list[Step]) -> bool:
    return bool(steps) and steps[-1].operation == ops.Activation("sigmoid")


def needs_tracing(steps: list[Step]) -> bool:
    """Whether `steps` may end in a squash that only `beneath_squash` can remove."""
    return ends_in_sigmoid(steps) or any(isinstance(step.operation, ops.Opaque) for step in steps[-2:])


def beneath_softmax(outputs: tf.Tensor) -> tf.Tensor:
    """In a graph, what entered the softmax that made `outputs`. Otherwise `outputs`."""
    logits = _input_of("Softmax", outputs)
    return outputs if logits is None else logits


def beneath_squash(outputs: tf.Tensor) -> tf.Tensor:
    """As `beneath_softmax`, and likewise for a sigmoid."""
    logits = _input_of("Sigmoid", outputs)
    if logits is None:
        return beneath_softmax(outputs)
    # Sigmoids that round to 1 tie, and the model's class depends on that. So the values are recovered from
    # the outputs, and only the gradient is that of the logits.
    logits = tf.clip_by_value(logits, -1e30, 1e30)
    return tf.stop_gradient(log_odds(outputs)) + (logits - tf.stop_gradient(logits))


def _input_of(kind: str, outputs: tf.Tensor) -> tf.Tensor | None:
    """What entered the operation of the graph that made `outputs`, if that is of this kind."""
    if tf.executing_eagerly():
        return None
    source = outputs.op
    while source.type in ("Cast", "Identity"):
        source = source.inputs[0].op
    return tf.cast(source.inputs[0], tf.float32) if source.type == kind else None


def _squash_of(layer: Any) -> str | None:
    activation = getattr(layer, "activation", None)
    return _SQUASH_TYPES.get(type(layer).__name__, activation.__name__ if activation in _SQUASHES else None)


def _last_calls(model: keras.Model) -> list[graph.Call]:
    """From the output back to the `scoring_call`."""
    calls = [graph.call_behind(model.outputs[0])]
    while _keeps_prediction(calls[-1].layer):
        calls.append(graph.call_behind(calls[-1].symbolic_inputs[0]))
    return calls


def _keeps_prediction(layer: Any) -> bool:
    if isinstance(layer, keras.Sequential):
        return all(map(_keeps_prediction, layer.layers))
    if isinstance(layer, layers.Activation):
        return is_linear_or_squashed(layer)
    return isinstance(layer, TwoClasses) or type(layer).__name__ in (*_NEUTRAL_TYPES, *_SQUASH_TYPES)
