"""The operations of each Keras layer whose arithmetic we know exactly."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import keras
import numpy as np
import tensorflow as tf
from keras import activations, layers

from roboc_keras.binary import HALVES, TwoClasses
from roboc_keras.internals.keras import operation_name
from roboc_keras.layers import CenterDense, NamedDense
from roboc_keras.network import operations as ops
from roboc_keras.network.graph import Call

Translation = list[ops.Operation] | None
"""Operations, each of which reads the one before it. None leaves the layer to Keras."""

MONOTONE = ("elu", "hard_sigmoid", "hard_tanh", "selu", "sigmoid", "softplus", "softsign", "tanh")
IDLE_AT_INFERENCE = (
    *("AlphaDropout", "Dropout", "GaussianDropout", "GaussianNoise", "SpatialDropout1D", "SpatialDropout2D"),
    *("RandomBrightness", "RandomContrast", "RandomFlip", "RandomRotation", "RandomTranslation"),
    *("AugMix", "CutMix", "MixUp", "RandAugment", "RandomColorDegeneration", "RandomColorJitter"),
    *("RandomElasticTransform", "RandomErasing", "RandomGaussianBlur", "RandomGrayscale", "RandomHue"),
    *("RandomInvert", "RandomPerspective", "RandomPosterization", "RandomSaturation", "RandomSharpness"),
    *("RandomShear", "RandomZoom", "Solarization"),
)
_ACTIVATIONS: dict[str, list[ops.Operation]] = {
    "linear": [],
    "relu": [ops.Relu()],
    "relu6": [ops.Relu(max_value=6.0)],
    "leaky_relu": [ops.Relu(negative_slope=0.2)],
    **{name: [ops.Activation(name)] for name in MONOTONE},
    **{name: [ops.SelfGated(name)] for name in ("gelu", "hard_silu", "mish", "silu")},
    **{name: [ops.Softmax(name)] for name in ("softmax", "log_softmax")},
}


def translate(call: Call, training: bool) -> Translation:
    """What `call` comes down to. Types must match exactly, since a subclass may do anything."""
    layer, kind = call.layer, type(call.layer)
    if call.node is None or any(x.dtype != "float32" for x in call.symbolic_inputs):
        return None
    if not isinstance(layer, keras.Layer):
        return _expression(call)
    # Mixed-precision and quantised layers have policies of other names.
    if layer.dtype_policy.name != "float32" or "call" in vars(layer) or not call.takes_only_inputs:
        return None
    if isinstance(layer, CenterDense) and kind.call is CenterDense.call:
        # This head is too small to matter for speed, and bfloat16 would round the logits to three digits.
        return [ops.Dense(_read(layer.kernel), None, always_float32=True)]
    return _RULES[kind](layer, replace(call, training=call.mode(training))) if kind in _RULES else None


def _read(weight: Any) -> Any:
    return None if weight is None else tf.cast(tf.convert_to_tensor(weight), tf.float32)


def _activation(function: Any) -> list[ops.Operation]:
    if type(function) is layers.LeakyReLU and function.dtype_policy.name == "float32":
        return [ops.Relu(function.negative_slope)]
    known = (found for name, found in _ACTIVATIONS.items() if function is getattr(activations, name))
    return next(known, [ops.Opaque(function)])


def _dense(layer: Any, call: Call) -> Translation:
    return [ops.Dense(_read(layer.kernel), _read(layer.bias)), *_activation(layer.activation)]


def _two_classes(layer: TwoClasses, call: Call) -> Translation:
    return [*([] if call.input_shape == (1,) else [ops.Reshape((1,))]), ops.Dense(_read(HALVES), None)]


def _convolution(layer: Any, call: Call) -> Translation:
    if layer.padding == "causal":
        return None
    bias, geometry = _read(layer.bias), (layer.strides, layer.padding, layer.dilation_rate)
    products: list[ops.Operation]
    if isinstance(layer, layers.SeparableConv2D):
        pointwise = ops.Conv(_read(layer.pointwise_kernel), bias, (1, 1), "valid", (1, 1))
        products = [ops.DepthwiseConv(_read(layer.depthwise_kernel), None, *geometry), pointwise]
    elif isinstance(layer, layers.DepthwiseConv2D):
        products = [ops.DepthwiseConv(_read(layer.kernel), bias, *geometry)]
    else:
        products = [ops.Conv(_read(layer.kernel), bias, *geometry, layer.groups)]
    if layer.data_format == "channels_first":
        last = len(call.input_shape)
        products = [_channels_to_end(call), *products, ops.Transpose((last, *range(1, last)))]
    return [*products, *_activation(layer.activation)]


def _channels_to_end(call: Call) -> ops.Transpose:
    return ops.Transpose((*range(2, len(call.input_shape) + 1), 1))


def _batch_normalization(layer: Any, call: Call) -> Translation:
    rank = len(call.input_shape) + 1
    later_axes = rank - 1 - layer.axis % rank
    if call.training and layer.trainable:
        if later_axes or layer.synchronized or getattr(layer, "renorm", False):
            return None
        scale = _read(layer.gamma) if layer.scale else tf.ones(layer.moving_mean.shape)
        offset = _read(layer.beta) if layer.center else tf.zeros(layer.moving_mean.shape)
        moving = layer.moving_mean, layer.moving_variance
        return [ops.BatchNorm(scale, offset, layer.epsilon, layer.momentum, *moving)]

    def along_axis(weight: Any) -> tf.Tensor:
        return tf.reshape(_read(weight), [-1] + [1] * later_axes) if later_axes else _read(weight)

    scale = tf.math.rsqrt(along_axis(layer.moving_variance) + layer.epsilon)
    scale = scale * along_axis(layer.gamma) if layer.scale else scale
    offset = along_axis(layer.beta) if layer.center else tf.zeros([])
    return [ops.Affine(scale, offset, along_axis(layer.moving_mean))]


def _rescaling(layer: layers.Rescaling, call: Call) -> Translation:
    scale = _read(layer.scale)
    if scale.shape.rank and keras.config.image_data_format() == "channels_first":  # As Keras does.
        scale = tf.reshape(scale, [*scale.shape, *[1] * (3 - scale.shape.rank)])
    return [ops.Affine(scale, _read(layer.offset))]


def _normalization(layer: layers.Normalization, call: Call) -> Translation:
    mean, variance = _statistic(layer, "mean"), _statistic(layer, "variance")
    deviation = tf.maximum(tf.sqrt(variance), keras.config.epsilon())
    return [ops.Affine(deviation, mean) if layer.invert else ops.Affine(1 / deviation, mean=mean)]


def _statistic(layer: layers.Normalization, name: str) -> tf.Tensor:
    """The mean or variance that Keras computes with, read from its weight so that a graph sees later values.

    Keras computes with a copy, which `adapt` and `load_weights` renew and `set_weights` does not.
    """
    copy, weight = getattr(layer, name), getattr(layer, f"adapt_{name}", None)
    with tf.init_scope():
        is_current = weight is not None and np.array_equal(np.ravel(copy), np.ravel(weight.numpy()))
    return tf.reshape(_read(weight), copy.shape) if is_current else _read(copy)


def _relu(layer: layers.ReLU, call: Call) -> Translation:
    if layer.threshold and layer.negative_slope:
        return None
    return [ops.Relu(layer.negative_slope, layer.max_value, layer.threshold)]


def _elu(layer: layers.ELU, call: Call) -> Translation:
    return [ops.Activation("elu", (layer.alpha,))] if 0 <= layer.alpha <= 10 else None


def _prelu(layer: layers.PReLU, call: Call) -> Translation:
    slope = _read(layer.alpha)
    # TensorFlow multiplies by a scalar much faster than it broadcasts.
    return [ops.PRelu(tf.reshape(slope, []) if slope.shape.num_elements() == 1 else slope)]


def _softmax(layer: Any, call: Call) -> Translation:
    return [ops.Softmax("softmax")] if layer.axis in (-1, len(call.input_shape)) else None


def _pool(layer: Any, call: Call) -> Translation:
    kind = ops.MaxPool if layer.pool_mode == "max" else ops.AveragePool
    return [kind(layer.pool_size, layer.strides, layer.padding, layer.data_format)]


def _global_pool(layer: Any, call: Call) -> Translation:
    is_max = isinstance(layer, layers.GlobalMaxPooling1D | layers.GlobalMaxPooling2D)
    first = 1 if layer.data_format == "channels_last" else 2
    axes = tuple(range(first, first + len(call.input_shape) - 1))
    return [(ops.GlobalMaxPool if is_max else ops.GlobalAveragePool)(axes, layer.keepdims)]


def _flatten(layer: layers.Flatten, call: Call) -> Translation:
    if len(call.input_shape) == 1:
        return []
    reorders = layer.data_format == "channels_first" and call.input_shape
    return [*([_channels_to_end(call)] if reorders else []), ops.Reshape(call.output_shape)]


def _per_axis(layer: Any, spatial: Any, for_channels: Any) -> tuple[Any, ...]:
    first = getattr(layer, "data_format", None) == "channels_first"
    return (for_channels, *spatial) if first else (*spatial, for_channels)


def _upsampling(layer: layers.UpSampling2D, call: Call) -> Translation:
    return [ops.Repeat(_per_axis(layer, layer.size, 1))] if layer.interpolation == "nearest" else None


def _concatenate(layer: layers.Concatenate, call: Call) -> Translation:
    axis = layer.axis % (len(call.input_shape) + 1)
    return [ops.Concatenate(axis)] if axis else None


_RULES: dict[type, Callable[[Any, Call], Translation]] = {
    layers.Dense: _dense,
    NamedDense: _dense,
    TwoClasses: _two_classes,
    layers.Conv1D: _convolution,
    layers.Conv2D: _convolution,
    layers.DepthwiseConv2D: _convolution,
    layers.SeparableConv2D: _convolution,
    layers.BatchNormalization: _batch_normalization,
    layers.Normalization: _normalization,
    layers.Rescaling: _rescaling,
    layers.Activation: lambda layer, _: _activation(layer.activation),
    layers.LeakyReLU: lambda layer, _: _activation(layer),
    layers.ReLU: _relu,
    layers.ELU: _elu,
    layers.PReLU: _prelu,
    layers.Softmax: _softmax,
    **{getattr(layers, f"{mode}Pooling{n}D"): _pool for mode in ("Max", "Average") for n in (1, 2)},
    **{
        getattr(layers, f"Global{mode}Pooling{n}D"): _global_pool
        for mode in ("Max", "Average")
        for n in (1, 2)
    },
    layers.Add: lambda *_: [ops.Add()],
    layers.Average: lambda *_: [ops.Average()],
    layers.Concatenate: _concatenate,
    layers.Flatten: _flatten,
    layers.Reshape: lambda _, call: [ops.Reshape(call.output_shape)],
    layers.Permute: lambda layer, _: [ops.Transpose(tuple(layer.dims))],
    layers.ZeroPadding1D: lambda layer, _: [ops.Pad(_per_axis(layer, [layer.padding], (0, 0)))],
    layers.ZeroPadding2D: lambda layer, _: [ops.Pad(_per_axis(layer, layer.padding, (0, 0)))],
    layers.Cropping1D: lambda layer, _: [ops.Crop(_per_axis(layer, [layer.cropping], (0, 0)))],
    layers.Cropping2D: lambda layer, _: [ops.Crop(_per_axis(layer, layer.cropping, (0, 0)))],
    layers.UpSampling2D: _upsampling,
    layers.Identity: lambda *_: [],
    layers.ActivityRegularization: lambda *_: [],
    **{getattr(layers, name): lambda _, call: None if call.training else [] for name in IDLE_AT_INFERENCE},
}


def _expression(call: Call) -> Translation:
    """`keras.ops` on symbolic tensors, such as `x + shortcut` and `(x - 0.5) / 0.25`."""
    name, (args, kwargs) = operation_name(call.layer), call.arguments(*call.symbolic_inputs)
    if kwargs:
        return None
    match name, *args:
        case "Flip", _ if call.layer.axis in (-1, 1, 2, 3):
            return [ops.Flip(call.layer.axis)]
        case "Relu", _:
            return [ops.Relu()]
        case "Sigmoid", _:
            return [ops.Activation("sigmoid")]
        case "Softmax", _:
            return _softmax(call.layer, call)
        case "Add", keras.KerasTensor() as x, keras.KerasTensor() as y if x.ndim == y.ndim:
            return [ops.Add()]
        case "Subtract", int() | float() as number, _:
            return [ops.Affine(-tf.ones([]), _read(number))]
        case "Subtract", _, int() | float() as number:
            return [ops.Affine(mean=_read(number))]
        case ("Add", _, int() | float() as number) | ("Add", int() | float() as number, _):
            return [ops.Affine(offset=_read(number))]
        case ("Multiply", _, int() | float() as number) | ("Multiply", int() | float() as number, _):
            return [ops.Affine(_read(number))]
        case "Divide" | "TrueDivide", _, int() | float() as number:
            return [ops.Affine(1 / _read(number))]
    return None
