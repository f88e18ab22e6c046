"""From a Keras model to steps: `graph` lists its calls, and `keras_layers` translates each."""

import inspect
import math
from functools import partial

import keras

from roboc_keras.binary import TwoClasses
from roboc_keras.network import endings, graph, keras_layers
from roboc_keras.network import operations as ops
from roboc_keras.network.graph import Call, Shape
from roboc_keras.network.steps import Step


def read(model: keras.Model, *, training: bool = False, penalties: bool = False) -> list[Step]:
    """The steps that do what `model` does, with its weights as they are now.

    With `penalties`, a layer with an activity regulariser is left to Keras, which records its loss.
    """
    calls = graph.calls(model)
    steps: list[Step] = []
    numbers = [0]
    for call in calls:
        inputs = tuple(numbers[number] for number in call.inputs)
        operations = keras_layers.translate(call, training)
        if penalties and getattr(call.layer, "activity_regularizer", None):
            operations = None
        if operations and isinstance(call.layer, TwoClasses) and call.layer.from_probability:
            # It undoes a sigmoid. We know what that gives only where both end the model.
            if call is calls[-1] and inputs == (len(steps),) and endings.ends_in_sigmoid(steps):
                inputs = steps.pop().inputs
            else:
                operations = None
        shape, source = call.input_shape if call.node else (), _describe(call)
        for operation in [ops.Opaque(partial(call, training=training))] if operations is None else operations:
            shape = _shape_after(operation, shape, call)
            steps.append(Step(operation, inputs, shape, source))
            inputs = (len(steps),)
        numbers.append(inputs[0])
    return steps


def read_logits(model: keras.Model) -> list[Step]:
    """The steps of `model` at inference, without a final softmax."""
    return endings.without_softmax(read(model))


def _shape_after(operation: ops.Operation, shape: Shape, call: Call) -> Shape:
    """Keras knows the shape after a whole `call`. These operations also occur partway through one."""
    match operation:
        case ops.Reshape():
            return operation.shape
        case ops.Transpose(axes):
            return tuple(shape[axis - 1] for axis in axes)
        case ops.Conv(kernel) | ops.DepthwiseConv(kernel):
            first = call.layer.data_format == "channels_first"
            channels = math.prod(kernel.shape[-1 if isinstance(operation, ops.Conv) else -2 :])
            return (*(call.output_shape[1:] if first else call.output_shape[:-1]), channels)
    return call.output_shape if call.node else ()


def _describe(call: Call) -> str:
    """The layer of `call`, with the likeliest reason why an interpreter may have no rule for it."""
    layer = call.layer
    name = f"{'model' if isinstance(layer, keras.Model) else 'layer'} {layer.name!r} ({type(layer).__name__})"
    if not isinstance(layer, keras.Layer):
        return name
    if graph.is_misread(layer):
        return f"{name}, whose answer in Keras differed from ours, worked out layer by layer,"
    if layer.dtype_policy.name != "float32":
        return f"{name}, which computes in {layer.dtype_policy.name} and not in float32,"
    if isinstance(layer, keras.Model):
        return f"{name}, which is not a plain, built graph of layers,"
    if call.training and "training" in inspect.signature(layer.call).parameters:
        return f"{name}, in the training mode that `training=` fixed for it or for an earlier layer,"
    activation = getattr(getattr(layer, "activation", None), "__name__", "linear")
    return name if activation == "linear" else f"{name}, with the activation {activation},"
