"""A smaller network with the same logits, for attacks to run on.

Training under interval bounds switches most units off for good. Bounds over the whole of [0, 1] prove which
ones, and a pass that skips them is several times cheaper.
"""

import itertools
from dataclasses import replace

import keras
import numpy as np
import tensorflow as tf
from keras import layers

from roboc_keras import network
from roboc_keras.bounds.intervals import Box, Ends, image_of
from roboc_keras.forward import true_float32
from roboc_keras.forward.pooling import pools_images
from roboc_keras.network import Rules, Step, endings, rule_for
from roboc_keras.network import operations as ops

_LEAST_SAVING = 0.25
_FLOAT32 = {"dtype": "float32"}  # Keras's global settings must not reach the copy.
_IMAGES = {"data_format": "channels_last", **_FLOAT32}

_LAYERS: Rules = {
    ops.Dense: lambda op: layers.Dense(op.kernel.shape[-1], kernel_initializer="zeros", **_FLOAT32),
    ops.Conv: lambda op: layers.Conv2D(
        *(op.kernel.shape[-1], op.kernel.shape[:2], op.strides, op.padding),
        dilation_rate=op.dilation,
        kernel_initializer="zeros",
        **_IMAGES,
    ),
    ops.Relu: lambda op: layers.ReLU(op.max_value, op.negative_slope, op.threshold, **_FLOAT32),
    ops.Activation: lambda op: layers.Activation(op.name, **_FLOAT32),
    ops.Softmax: lambda op: layers.Activation(op.name, **_FLOAT32),
    ops.MaxPool: lambda op: layers.MaxPooling2D(op.size, op.strides, op.padding, **_IMAGES),
    ops.Reshape: lambda op: layers.Flatten(**_IMAGES),
}
"""The layer that stands for each operation in the copy. None of those without weights mixes channels."""


def without_dead_units(classifier: keras.Model, image_shape: tuple[int, ...]) -> keras.Model:
    """A copy of `classifier` without the channels that are zero for every image in [0, 1].

    Returns `classifier` itself unless it is a plain chain of convolutions, pooling and dense layers that
    loses a good part of its weights.
    """
    steps = network.read(classifier)
    if not _is_plain_chain(steps) or len(classifier.inputs[0].shape[1:]) != len(image_shape):
        return classifier
    operations = _narrowed([step.operation for step in steps], image_shape)
    linears = [operation for operation in operations if isinstance(operation, ops.Linear)]
    weights = [np.asarray(weight) for linear in linears for weight in (linear.kernel, linear.bias)]
    if not linears or sum(map(np.size, weights)) > (1 - _LEAST_SAVING) * classifier.count_params():
        return classifier
    copies = [rule_for(_LAYERS, operation)(operation) for operation in operations]
    pruned = keras.Sequential([keras.Input(image_shape, dtype="float32"), *copies])
    pruned.dtype_policy = "float32"
    pruned.set_weights(weights)
    return pruned


def _is_plain_chain(steps: list[Step]) -> bool:
    is_chain = all(step.inputs == (number,) for number, step in enumerate(steps))
    return is_chain and all(_is_plain(step.operation) for step in endings.without_softmax(steps))


def _is_plain(operation: ops.Operation) -> bool:
    match operation:
        case ops.Conv():
            return len(operation.strides) == 2 and operation.groups == 1
        case ops.MaxPool():
            return pools_images(operation)
        case ops.Reshape():
            return len(operation.shape) == 1
        case ops.Activation():
            return not operation.arguments
    return isinstance(operation, ops.Dense | ops.Relu)


@true_float32()
def _narrowed(chain: list[ops.Operation], image_shape: tuple[int, ...]) -> list[ops.Operation]:
    """`chain` without the channels of each `Linear` that are always zero where the next one reads them."""
    linears = {i: _with_arrays(op) for i, op in enumerate(chain) if isinstance(op, ops.Linear)}
    box: Box = Ends(tf.zeros((2, *image_shape)), tf.ones((2, *image_shape)))  # A pair is faster than one.
    for writer, reader in itertools.pairwise([-1, *linears]):
        for operation in chain[max(writer, 0) : reader]:
            box = image_of(operation, box)
        if writer >= 0:
            linears[writer], linears[reader] = _without_zero_channels(linears[writer], box, linears[reader])
    return [linears.get(index, operation) for index, operation in enumerate(chain)]


def _with_arrays(linear: ops.Linear) -> ops.Linear:
    bias = np.zeros(linear.kernel.shape[-1]) if linear.bias is None else linear.bias.numpy()
    return replace(linear, kernel=linear.kernel.numpy(), bias=bias)


def _without_zero_channels(writer: ops.Linear, box: Box, reader: ops.Linear) -> tuple[ops.Linear, ops.Linear]:
    """`box` holds what `reader` reads. Flattening may have put many positions of each channel in it."""
    nonzero = (box.lower.numpy() != 0) | (box.upper.numpy() != 0)
    alive = nonzero.reshape(-1, writer.kernel.shape[-1]).any(axis=0)
    alive |= not alive.any()
    rows = np.resize(alive, reader.kernel.shape[-2])
    return (
        replace(writer, kernel=writer.kernel[..., alive], bias=np.asarray(writer.bias)[alive]),
        replace(reader, kernel=reader.kernel[..., rows, :]),
    )
