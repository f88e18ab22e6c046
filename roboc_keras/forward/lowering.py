"""Keras layers as `operations`, for those layers whose arithmetic we know exactly."""

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import keras
import numpy as np
import tensorflow as tf
from keras import activations, layers
from keras.src import ops as symbolic

from roboc_keras.binary import HALVES, TwoClasses
from roboc_keras.forward.convolution import Convolution
from roboc_keras.forward.normalization import normalize_batch
from roboc_keras.forward.operations import (
    Activation,
    Affine,
    Linear,
    MaxPool,
    Opaque,
    Operation,
    PReLU,
    Routing,
    Softmax,
    Step,
    Unbounded,
    dense_product,
)
from roboc_keras.forward.pooling import Pooling
from roboc_keras.layers import CenterDense, NamedDense
from roboc_keras.network.graph import Call


def _named(*names: str, source: Any = layers) -> tuple[Any, ...]:
    return tuple(getattr(source, name) for name in names)


_MONOTONE = _named(
    *("elu", "hard_sigmoid", "hard_tanh", "leaky_relu", "relu6", "selu", "sigmoid", "softplus", "softsign"),
    "tanh",
    source=activations,
)
_SMOOTH = _named("gelu", "hard_silu", "mish", "silu", source=activations)
"""These dip below zero, so they have no bound, but they work in half precision."""
_NOISE = _named(
    *("AlphaDropout", "Dropout", "GaussianDropout", "GaussianNoise", "SpatialDropout1D", "SpatialDropout2D"),
    *("RandomBrightness", "RandomContrast", "RandomFlip", "RandomRotation", "RandomTranslation"),
    *("AugMix", "CutMix", "MixUp", "RandAugment", "RandomColorDegeneration", "RandomColorJitter"),
    *("RandomElasticTransform", "RandomErasing", "RandomGaussianBlur", "RandomGrayscale", "RandomHue"),
    *("RandomInvert", "RandomPerspective", "RandomPosterization", "RandomSaturation", "RandomSharpness"),
    *("RandomShear", "RandomZoom", "Solarization"),
)
_MOVES = _named(
    *("Cropping1D", "Cropping2D", "Flatten", "Permute", "Reshape", "ZeroPadding1D", "ZeroPadding2D")
)
_MAX_POOLS = _named("MaxPooling1D", "MaxPooling2D", "GlobalMaxPooling1D", "GlobalMaxPooling2D")
_AVERAGE_POOLS = _named("AveragePooling1D", "AveragePooling2D")
_GLOBAL_AVERAGE_POOLS = _named("GlobalAveragePooling1D", "GlobalAveragePooling2D")
_CONVOLUTIONS = _named("Conv1D", "Conv2D", "DepthwiseConv2D", "SeparableConv2D")


def lower(
    calls: list[Call], *, training: bool = False, update: tf.Tensor | bool = True, penalties: bool = False
) -> list[Step]:
    """The steps that do what `calls` do, with the weights as they are now.

    Where `update` is false, BatchNorm in training mode leaves its moving statistics alone. With `penalties`,
    a layer with an activity regulariser is left to Keras, which records its loss.
    """
    steps: list[Step] = []
    numbers = [0]
    for call in calls:
        inputs = tuple(numbers[number] for number in call.inputs)
        operations = _operations(call, call.mode(training), update)
        if penalties and getattr(call.layer, "activity_regularizer", None):
            operations = None
        if operations and _inverts_sigmoid(call):
            if call is calls[-1] and inputs == (len(steps),) and ends_in_sigmoid(steps):
                inputs = steps.pop().inputs
            else:
                operations = None
        for operation in [Opaque(call, training)] if operations is None else operations:
            steps.append(Step(operation, inputs, call))
            inputs = (len(steps),)
        numbers.append(inputs[0])
    return steps


def without_softmax(steps: list[Step]) -> list[Step]:
    return steps[:-1] if steps and isinstance(steps[-1].operation, Softmax) else steps


def ends_in_sigmoid(steps: list[Step]) -> bool:
    return bool(steps) and getattr(steps[-1].operation, "function", None) is activations.sigmoid


def _inverts_sigmoid(call: Call) -> bool:
    return isinstance(call.layer, TwoClasses) and call.layer.from_probability


def _operations(call: Call, training: bool, update: tf.Tensor | bool) -> list[Operation] | None:
    """What `call` comes down to, or None. Types must match exactly, since a subclass may do anything."""
    layer, kind = call.layer, type(call.layer)
    if call.node is None or any(x.dtype != "float32" for x in call.node.input_tensors):
        return None
    if not isinstance(layer, keras.Layer):
        return _arithmetic(call)
    # Mixed-precision and quantised layers have policies of other names.
    if layer.dtype_policy.name != "float32" or "call" in vars(layer):
        return None
    if not call.takes_only_inputs:
        return None
    rank = call.node.input_tensors[0].ndim
    if kind in (layers.Dense, NamedDense):
        return [_linear(dense_product, layer.kernel, layer.bias), *_activation(layer.activation)]
    if isinstance(layer, CenterDense) and kind.call is CenterDense.call:
        return [_linear(dense_product, layer.kernel, None)]
    if kind is TwoClasses:
        column: list[Operation] = [] if rank == 2 else [Routing(partial(tf.reshape, shape=[-1, 1]))]
        return [*column, _linear(dense_product, HALVES, None)]
    if kind is layers.Activation:
        return _activation(layer.activation)
    if kind in _CONVOLUTIONS:
        return _convolution(layer)
    if kind is layers.BatchNormalization:
        if not (training and layer.trainable):
            return [_moving_normalization(layer, rank)]
        plain = (
            layer.axis % rank == rank - 1 and not layer.synchronized and not getattr(layer, "renorm", False)
        )
        return [Unbounded(partial(normalize_batch, layer, update=update))] if plain else None
    idle = (kind in _NOISE and not training) or (kind is layers.Flatten and rank == 2)
    if idle or kind in (layers.Identity, layers.ActivityRegularization):
        return []
    return _rescaling(layer) or _nonlinearity(layer, rank) or _routing(layer, len(call.inputs))


def _read(weight: Any) -> tf.Tensor:
    return tf.cast(tf.convert_to_tensor(weight), tf.float32)


def _linear(product: Callable[..., tf.Tensor], kernel: Any, bias: Any, depthwise: bool = False) -> Linear:
    return Linear(product, _read(kernel), None if bias is None else _read(bias), depthwise)


def _convolution(layer: Any) -> list[Operation] | None:
    if layer.padding == "causal":
        return None
    kind = type(layer)
    settings = {"strides": layer.strides, "padding": layer.padding, "dilation_rate": layer.dilation_rate}
    depthwise = partial(keras.ops.depthwise_conv, data_format="channels_last", **settings)
    product: Callable[..., tf.Tensor] = partial(keras.ops.conv, data_format="channels_last", **settings)
    if kind is layers.Conv2D and layer.groups == 1 and layer.dilation_rate == (1, 1):
        product = Convolution(layer.strides, layer.padding)
    operations: list[Operation]
    if kind is layers.SeparableConv2D:
        pointwise = _linear(Convolution((1, 1), "valid"), layer.pointwise_kernel, layer.bias)
        operations = [_linear(depthwise, layer.depthwise_kernel, None, depthwise=True), pointwise]
    elif kind is layers.DepthwiseConv2D:
        operations = [_linear(depthwise, layer.kernel, layer.bias, depthwise=True)]
    else:
        operations = [_linear(product, layer.kernel, layer.bias)]
    if layer.data_format == "channels_first":
        there, back = (partial(keras.ops.moveaxis, source=a, destination=b) for a, b in [(1, -1), (-1, 1)])
        operations = [Routing(there), *operations, Routing(back)]
    return [*operations, *_activation(layer.activation)]


def _moving_normalization(layer: Any, rank: int) -> Affine:
    axis = layer.axis % rank

    def along_axis(weight: Any) -> tf.Tensor:
        return (
            _read(weight) if axis == rank - 1 else tf.reshape(_read(weight), [-1] + [1] * (rank - 1 - axis))
        )

    scale = tf.math.rsqrt(along_axis(layer.moving_variance) + layer.epsilon)
    scale = scale * along_axis(layer.gamma) if layer.scale else scale
    offset = along_axis(layer.beta) if layer.center else tf.zeros([])
    return Affine(scale, offset, along_axis(layer.moving_mean))


def _rescaling(layer: Any) -> list[Operation] | None:
    if type(layer) is layers.Rescaling:
        scale = _read(layer.scale)
        if scale.shape.rank and keras.config.image_data_format() == "channels_first":  # As Keras does.
            scale = tf.reshape(scale, [*scale.shape, *[1] * (3 - scale.shape.rank)])
        return [Affine(scale, _read(layer.offset))]
    if type(layer) is layers.Normalization:
        mean, variance = _statistic(layer, "mean"), _statistic(layer, "variance")
        deviation = tf.maximum(tf.sqrt(variance), keras.config.epsilon())
        return [Affine(deviation, mean) if layer.invert else Affine(1 / deviation, mean=mean)]
    return None


def _statistic(layer: layers.Normalization, name: str) -> tf.Tensor:
    """The mean or variance that Keras computes with, read from its weight so that a graph sees later values.

    Keras computes with a copy, which `adapt` and `load_weights` renew and `set_weights` does not.
    """
    copy, weight = getattr(layer, name), getattr(layer, f"adapt_{name}", None)
    with tf.init_scope():
        is_current = weight is not None and np.array_equal(np.ravel(copy), np.ravel(weight.numpy()))
    return tf.reshape(_read(weight), copy.shape) if is_current else _read(copy)


def _activation(function: Any) -> list[Operation]:
    if function is activations.linear:
        return []
    if function is activations.relu:
        return [Activation(tf.nn.relu, exact=True)]
    if function in (activations.softmax, activations.log_softmax):
        return [Softmax(function)]
    if function in _MONOTONE:
        return [Activation(function)]
    if type(function) is layers.LeakyReLU and function.dtype_policy.name == "float32":
        return [Activation(function.call)]
    if function in _SMOOTH:
        return [Unbounded(function)]
    # It may be a user's function, or a layer, that knows only float32.
    return [Unbounded(lambda x: function(tf.cast(x, tf.float32)))]


def _nonlinearity(layer: Any, rank: int) -> list[Operation] | None:
    kind = type(layer)
    if kind is layers.PReLU:
        slope = _read(layer.alpha)
        # TensorFlow multiplies by a scalar much faster than it broadcasts.
        return [PReLU(tf.reshape(slope, []) if slope.shape.num_elements() == 1 else slope)]
    if kind is layers.ReLU and 0 in (layer.threshold, layer.negative_slope):
        return [Activation(layer.call, exact=layer.negative_slope == 0)]
    if kind is layers.LeakyReLU or (kind is layers.ELU and 0 <= layer.alpha <= 10):
        return [Activation(layer.call)]
    if kind is layers.Softmax and layer.axis in (-1, rank - 1):
        return [Softmax(tf.nn.softmax)]
    if kind is layers.MaxPooling2D and layer.data_format == "channels_last":
        return [MaxPool(Pooling(layer.pool_size, layer.strides, layer.padding))]
    return [MaxPool(layer.call)] if kind in _MAX_POOLS else None


def _routing(layer: Any, inputs: int) -> list[Operation] | None:
    kind = type(layer)
    if kind in _MOVES or (kind is layers.UpSampling2D and layer.interpolation == "nearest"):
        return [Routing(layer.call)]
    if kind in _AVERAGE_POOLS:
        return [Routing(layer.call, terms=lambda x: math.prod(layer.pool_size))]
    if kind in _GLOBAL_AVERAGE_POOLS:
        area = slice(1, -1) if layer.data_format == "channels_last" else slice(2, None)
        return [Routing(layer.call, terms=lambda x: tf.reduce_prod(tf.shape(x)[area]))]
    if kind in (layers.Add, layers.Average, layers.Concatenate):
        terms = None if kind is layers.Concatenate else lambda x: inputs
        return [Routing(lambda *tensors: layer.call(list(tensors)), terms)]
    return None


def _arithmetic(call: Call) -> list[Operation] | None:
    """Expressions on symbolic tensors, such as `x + shortcut` and `(x - 0.5) / 0.25`."""
    kind, args = type(call.layer), call.node.arguments.args
    if call.node.arguments.kwargs:
        return None
    if kind is symbolic.numpy.Flip and isinstance(call.layer.axis, int) and call.layer.axis in (-1, 1, 2, 3):
        return [Routing(call.layer.call)]
    if kind is symbolic.nn.Relu:
        return _activation(activations.relu)
    if kind is symbolic.nn.Sigmoid:
        return _activation(activations.sigmoid)
    if kind is symbolic.nn.Softmax and call.layer.axis == -1:
        return _activation(activations.softmax)
    if kind is symbolic.numpy.Add and all(isinstance(x, keras.KerasTensor) for x in args):
        return [Routing(tf.add, terms=lambda x: 2)]
    constants = [x for x in args if isinstance(x, int | float)]
    if len(args) != 2 or len(constants) != 1 or len(call.inputs) != 1:
        return None
    constant, is_second = tf.constant(constants[0], tf.float32), isinstance(args[0], keras.KerasTensor)
    if kind is symbolic.numpy.Add:
        return [Affine(offset=constant)]
    if kind is symbolic.numpy.Multiply:
        return [Affine(constant)]
    if kind is symbolic.numpy.Subtract:
        return [Affine(mean=constant) if is_second else Affine(-tf.ones([]), constant)]
    if kind in (symbolic.numpy.Divide, symbolic.numpy.TrueDivide) and is_second:
        return [Affine(1 / constant)]
    return None
