"""Which classifiers have bounds."""

import inspect

import keras
import tensorflow as tf

from roboc_keras.adapters.keras_models import fitted
from roboc_keras.bounds.intervals import BOUNDED
from roboc_keras.forward.lowering import lower, without_softmax
from roboc_keras.forward.operations import Step
from roboc_keras.network import graph


@tf.autograph.experimental.do_not_convert
def obstacle(classifier: keras.Model) -> str | None:
    """A sentence that names the first layer with no interval bound, or None if all have one."""
    if graph.has_graph(classifier):
        try:
            classifier = fitted(classifier, classifier.inputs[0].shape[1:])
        except ValueError as refusal:
            return str(refusal)
    return _obstacle(classifier, without_softmax(lower(graph.calls(classifier))))


def bounded_steps(classifier: keras.Model) -> list[Step]:
    """The steps from images to logits. Raises ValueError if there is an `obstacle`."""
    steps = without_softmax(lower(graph.calls(classifier)))
    if reason := _obstacle(classifier, steps):
        raise ValueError(reason)
    return steps


def _obstacle(classifier: keras.Model, steps: list[Step]) -> str | None:
    for step in steps:
        if not isinstance(step.operation, BOUNDED):
            return _describe(step.call)
    shape = classifier.outputs[0].shape
    if len(shape) != 2 or shape[1] is None:
        return f"The model {classifier.name!r} gives outputs of shape {shape}, not (batch, classes)."
    return None


def _describe(call: graph.Call) -> str:
    layer = call.layer
    name = f"{layer.name!r} ({type(layer).__name__})"
    if graph.is_misread(layer):
        return (
            f"In a check, Keras's answer for the model {layer.name!r} differed from ours, worked out "
            "layer by layer. So the model is simply called, and nothing is proved about it."
        )
    policy = layer.dtype_policy.name if isinstance(layer, keras.Layer) else "float32"
    if policy != "float32":
        return f"The layer {name} computes in {policy}, and bounds need float32."
    if isinstance(layer, keras.Model):
        return f"The model {name} has no interval bound, as it is not a plain, built graph of layers."
    if call.training and "training" in inspect.signature(layer.call).parameters:
        return (
            f"The layer {name} is in training mode, which `training=` fixed for it or for an earlier layer."
        )
    activation = getattr(getattr(layer, "activation", None), "__name__", "linear")
    detail = "" if activation == "linear" else f", with the activation {activation},"
    return f"The layer {name}{detail} has no interval bound."
