"""The network of the certified recipe."""

import math

import keras
from keras import layers

from roboc_keras.layers import OrthogonalDense
from roboc_keras.models.parts import (
    CHANNELS_LAST,
    batch_normalization,
    conv2d,
    linear_features,
    require_size,
)

WIDTH = 96
_SIDE = 32
"""Larger images are averaged down to about this side."""
_LARGEST_MAP = 40
"""In positions. The dense layer reads the whole of the last map."""


def certified_cnn(
    input_shape: tuple[int, int, int],
    classes: int = 10,
    *,
    width: int = WIDTH,
    dead_zone: float = 0.0,
    scale: float = 10.0,
    head: keras.Layer | None = None,
) -> keras.Model:
    """Strided convolutions of ½ and 1 times `width` channels, then a dense layer of 4 times `width` units.

    It is shallow because bounds loosen with each layer. BatchNorm before each ReLU keeps the units alive.

    Args:
        dead_zone: pixels this near to black or white count as black or white. At ε or more, no attack
            changes how the network sees a black or white pixel. It must lie in [0, 0.5).
        head: takes the place of `OrthogonalDense(classes, scale)`.
    """
    require_size("certified_cnn", input_shape, 1)
    if not 0 <= dead_zone < 0.5:
        raise ValueError(f"`dead_zone` must lie in [0, 0.5), but is {dead_zone}.")
    head = head or OrthogonalDense(classes, scale)
    images = keras.Input(input_shape)
    x = _convolve(_shrunk(_pixels(images, dead_zone)), max(width // 2, 1), 4)
    x = _convolve(x, width, 3)
    while x.shape[1] * x.shape[2] > _LARGEST_MAP:
        x = _convolve(x, width, 3)
    x = layers.Flatten(**CHANNELS_LAST)(x)
    x = _activated(layers.Dense(4 * width, use_bias=False, kernel_initializer=_start(x.shape[-1]))(x))
    return keras.Model(images, head(linear_features(head)(x)), name="certified_cnn")


def _pixels(images: keras.KerasTensor, dead_zone: float) -> keras.KerasTensor:
    if not dead_zone:
        return layers.Rescaling(4.0, offset=-2.0)(images)
    stretch = 1 / (1 - 2 * dead_zone)
    return layers.ReLU(max_value=1.0)(layers.Rescaling(stretch, offset=-dead_zone * stretch)(images))


def _shrunk(x: keras.KerasTensor) -> keras.KerasTensor:
    """Averaging, unlike another convolution, leaves the bounds exact."""
    height, width = x.shape[1:3]
    factor = math.floor(math.sqrt(height * width) / _SIDE)
    if factor < 2:
        return x
    return layers.AveragePooling2D((min(factor, height), min(factor, width)), **CHANNELS_LAST)(x)


def _convolve(x: keras.KerasTensor, channels: int, size: int) -> keras.KerasTensor:
    start = _start(size * size * x.shape[-1])
    return _activated(conv2d(channels, size, 2, padding="same", use_bias=False, kernel_initializer=start)(x))


def _activated(x: keras.KerasTensor) -> keras.KerasTensor:
    return layers.ReLU()(batch_normalization()(x))


def _start(fan_in: int) -> keras.Initializer:
    """The deviation at which a layer does not widen an interval (Shi et al., 2021)."""
    return keras.initializers.RandomNormal(stddev=math.sqrt(2 * math.pi) / fan_in)
