"""Shallow networks for small images."""

from collections.abc import Callable
from typing import Any

import keras
import numpy as np
from keras import layers

from roboc_keras.layers import OrthogonalDense
from roboc_keras.models.parts import CHANNELS_LAST, conv2d, prelu, require_size

FEATURES = 256


def small_cnn(
    input_shape: tuple[int, int, int],
    classes: int = 10,
    *,
    scale: float = 10.0,
    head: keras.Layer | None = None,
    for_bounds: bool = False,
) -> keras.Model:
    """The paper's network for MNIST and Fashion-MNIST.

    Args:
        head: takes the place of `OrthogonalDense(classes, scale)`.
        for_bounds: the variant that trains well under interval bounds: ReLU for PReLU, no dropout,
            smaller initial weights, and linear features, which fold into the head.
    """
    require_size("small_cnn", input_shape, 16)

    def activated(layer: Callable[..., keras.Layer], *sizes: int) -> list[keras.Layer]:
        if for_bounds:
            return [layer(*sizes, activation="relu", **_gentle_start())]
        if layer is conv2d:
            return [layer(*sizes, kernel_initializer="he_normal"), prelu(4)]
        # PyTorch's default for a linear layer, which the paper's results rest on: uniform in ±1/√fan-in.
        start = keras.initializers.VarianceScaling(1 / 3, distribution="uniform")
        return [layer(*sizes, kernel_initializer=start), prelu(2)]

    stack = [keras.Input(input_shape)]
    for filters in (32, 64):
        stack += [*activated(conv2d, filters, 3), *activated(conv2d, filters, 3)]
        stack += [layers.MaxPooling2D(**CHANNELS_LAST)]
    stack += [layers.Flatten(**CHANNELS_LAST), *activated(layers.Dense, 200)]
    if for_bounds:
        stack += [layers.Dense(FEATURES, **_gentle_start())]
    else:
        stack += [layers.Dropout(0.5), *activated(layers.Dense, FEATURES)]
    return keras.Sequential([*stack, head or OrthogonalDense(classes, scale)], name="small_cnn")


def strided_cnn(
    input_shape: tuple[int, int, int],
    classes: int = 10,
    *,
    scale: float = 10.0,
    head: keras.Layer | None = None,
) -> keras.Model:
    """The fast recipe's network for small grey images.

    Strides take the place of pooling, so a pass costs a third of `small_cnn`'s arithmetic. The features
    are linear, so interval bounds fold them into the head. `head` takes the place of `OrthogonalDense`.
    """
    require_size("strided_cnn", input_shape, 1)
    stack = [
        keras.Input(input_shape),
        _pixel_thresholds(input_shape),
        conv2d(32, 4, strides=2, padding="same", activation="relu", **_gentle_start()),
        conv2d(64, 4, strides=2, padding="same", activation="relu", **_gentle_start()),
        layers.Flatten(**CHANNELS_LAST),
        layers.Dense(320, activation="relu", **_gentle_start()),
        layers.Dense(FEATURES, **_gentle_start()),
    ]
    return keras.Sequential([*stack, head or OrthogonalDense(classes, scale)], name="strided_cnn")


def _pixel_thresholds(input_shape: tuple[int, int, int]) -> keras.Layer:
    """Four trainable views of each pixel, which start as x, x − 0.3, x − 0.6 and 0.7 − x, cut off at zero.

    A black or white pixel stays at exactly zero in some view however it is attacked, so the layers above
    get inputs without uncertainty. From a random start the few units of this layer can all die.
    """
    channels = input_shape[-1]
    layer = conv2d(4 * channels, 1, activation="relu")
    layer.build((None, *input_shape))
    slopes, offsets = [1.0, 1.0, 1.0, -1.0], [0.0, -0.3, -0.6, 0.7]
    layer.set_weights([np.kron(np.eye(channels), slopes)[None, None], np.tile(offsets, channels)])
    return layer


def _gentle_start() -> dict[str, Any]:
    """Deviation 0.7/√fan-in. Intervals widen with each layer's absolute weights, so He's √2 is too much."""
    return {
        "kernel_initializer": keras.initializers.VarianceScaling(0.7**2, distribution="untruncated_normal")
    }
