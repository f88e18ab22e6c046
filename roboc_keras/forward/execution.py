"""The interpreter that computes: what each operation does to tensors."""

import functools
import math
from dataclasses import dataclass
from typing import Any

import keras
import tensorflow as tf

from roboc_keras.forward import pooling, winograd
from roboc_keras.forward.convolution import Convolution
from roboc_keras.forward.normalization import normalize_batch
from roboc_keras.forward.prelu import prelu
from roboc_keras.network import Rules, Step, interpret, rule_for
from roboc_keras.network import operations as ops


class WinogradConv(ops.Linear):
    """A 3×3 convolution with stride 1 and "same" padding, whose kernel is `winograd.transformed`."""


@dataclass(frozen=True)
class PReluIfNegative(ops.Operation):
    """A `PRelu` if its one slope is negative, and otherwise nothing."""

    slope: tf.Tensor


def apply(operation: ops.Operation, *inputs: tf.Tensor) -> tf.Tensor:
    """The result of one operation: in its kernel's dtype if it has one, and mostly in its input's."""
    return rule_for(RULES, operation)(operation, *inputs)


def execute(steps: list[Step], images: tf.Tensor, replaced_rules: Rules | None = None) -> tf.Tensor:
    """The float32 output of `steps`."""
    rules = {**RULES, **(replaced_rules or {})}

    def run(operation: ops.Operation, *values: tuple[Any, bool]) -> tuple[Any, bool]:
        # Our lower precision must not reach Keras's layers, nor theirs ours.
        to_keras = isinstance(operation, ops.Opaque)
        inputs = [x if from_keras == to_keras else tf.cast(x, tf.float32) for x, from_keras in values]
        return rule_for(rules, operation)(operation, *inputs), to_keras

    outputs, _ = interpret(steps, (images, True), run)
    return tf.cast(only_output(outputs), tf.float32)


def only_output(outputs: Any) -> tf.Tensor:
    tensors = keras.tree.flatten(outputs)
    if len(tensors) != 1:
        raise ValueError(f"The model must have one output, but has {len(tensors)}. Pass it through rk.adapt.")
    return tensors[0]


def _linear(linear: ops.Linear, x: tf.Tensor, *, stock_gradient: bool = False) -> tf.Tensor:
    x, kernel = tf.cast(x, linear.kernel.dtype), linear.kernel
    match linear:
        case ops.Dense():
            y = tf.matmul(x, kernel)
        case ops.Conv(strides=(down, across), dilation=(1, 1), groups=1):
            convolution = Convolution((down, across), linear.padding)
            y = convolution.plain(x, kernel) if stock_gradient else convolution(x, kernel)
        case ops.Conv() | ops.DepthwiseConv():
            convolve = keras.ops.conv if isinstance(linear, ops.Conv) else keras.ops.depthwise_conv
            y = convolve(x, kernel, linear.strides, linear.padding, "channels_last", linear.dilation)
        case WinogradConv():
            y = winograd.convolve(x, kernel)
    # oneDNN fuses `bias_add` into the product, but not `+`.
    return y if linear.bias is None else tf.nn.bias_add(y, linear.bias)


def _affine(affine: ops.Affine, x: tf.Tensor) -> tf.Tensor:
    return x * tf.cast(affine.scale, x.dtype) + tf.cast(affine.offset - affine.mean * affine.scale, x.dtype)


def _in_narrowest_dtype(inputs: tuple[tf.Tensor, ...]) -> list[tf.Tensor]:
    narrowest = min((x.dtype for x in inputs), key=lambda dtype: dtype.size)
    return [tf.cast(x, narrowest) for x in inputs]


def _add(_: ops.Operation, *inputs: tf.Tensor) -> tf.Tensor:
    rank = max(x.shape.rank for x in inputs)
    terms = [
        x if x.shape.rank == rank else x[:, *[None] * (rank - x.shape.rank)]
        for x in _in_narrowest_dtype(inputs)
    ]
    return functools.reduce(tf.add, terms)


def _reshape(reshape: ops.Reshape, x: tf.Tensor) -> tf.Tensor:
    # Stating a free size, where `x` settles it, keeps the result's shape known in a graph.
    count = x.shape[1:].num_elements()
    free = -1 if count is None else count // math.prod(filter(None, reshape.shape))
    return tf.reshape(x, (keras.ops.shape(x)[0], *(size or free for size in reshape.shape)))


def _repeat(repeat: ops.Repeat, x: tf.Tensor) -> tf.Tensor:
    for axis, times in enumerate(repeat.times, 1):
        x = x if times == 1 else keras.ops.repeat(x, times, axis)
    return x


RULES: Rules = {
    ops.Linear: _linear,
    ops.Affine: _affine,
    ops.BatchNorm: normalize_batch,
    ops.Relu: lambda op, x: keras.activations.relu(x, op.negative_slope, op.max_value, op.threshold),
    ops.Activation: lambda op, x: getattr(keras.activations, op.name)(x, *op.arguments),
    ops.SelfGated: lambda op, x: getattr(keras.activations, op.name)(x),
    ops.Softmax: lambda op, x: getattr(keras.activations, op.name)(tf.cast(x, tf.float32)),
    ops.PRelu: lambda op, x: prelu(x, op.slope),
    PReluIfNegative: lambda op, x: tf.cond(op.slope < 0, lambda: prelu(x, op.slope), lambda: x),
    ops.MaxPool: pooling.max_pool,
    ops.AveragePool: lambda op, x: keras.ops.average_pool(x, op.size, op.strides, op.padding, op.data_format),
    ops.GlobalMaxPool: lambda op, x: keras.ops.max(x, op.axes, op.keepdims),
    ops.GlobalAveragePool: lambda op, x: keras.ops.mean(x, op.axes, op.keepdims),
    ops.Add: _add,
    ops.Average: lambda op, *inputs: _add(op, *inputs) / len(inputs),
    ops.Concatenate: lambda op, *inputs: tf.concat(_in_narrowest_dtype(inputs), op.axis),
    ops.Reshape: _reshape,
    ops.Transpose: lambda op, x: tf.transpose(x, (0, *op.axes)),
    ops.Flip: lambda op, x: tf.reverse(x, [op.axis]),
    ops.Pad: lambda op, x: tf.pad(x, [(0, 0), *op.amounts]),
    ops.Crop: lambda op, x: x[:, *(slice(start, -end or None) for start, end in op.amounts)],
    ops.Repeat: _repeat,
    ops.Opaque: lambda op, *inputs: op.function(*inputs),
}

STOCK_GRADIENTS: Rules = {
    ops.Linear: functools.partial(_linear, stock_gradient=True),
    ops.MaxPool: pooling.plain,
}
"""Rules without our faster gradients, which a loaded SavedModel cannot take inside a `tf.cond`."""
