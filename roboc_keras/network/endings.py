"""Recognises the softmax, log-softmax or sigmoid that ends a classifier, here called its *squash*."""

from typing import Any

import keras
from keras import activations, layers

from roboc_keras.binary import TwoClasses
from roboc_keras.network import graph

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
