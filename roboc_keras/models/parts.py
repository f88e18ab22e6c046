"""Pieces that the networks share."""

import math
from functools import partial

import keras

CHANNELS_LAST = {"data_format": "channels_last"}
"""For every layer that has a data format, since Keras's global default may be the other."""
_FEWEST_FEATURES = 64
conv2d = partial(keras.layers.Conv2D, **CHANNELS_LAST)


def prelu(rank: int) -> keras.Layer:
    """The paper's activation: one slope, starting at 0.25. Keras's default is a slope per element, at 0."""
    return keras.layers.PReLU(keras.initializers.Constant(0.25), shared_axes=list(range(1, rank)))


def require_size(name: str, input_shape: tuple[int, int, int], least: int) -> None:
    if len(input_shape) != 3 or min(input_shape[:2]) < least:
        raise ValueError(
            f"{name} needs images of (height, width, channels), at least {least}×{least}, not {input_shape}."
        )


def linear_features(head: keras.Layer) -> keras.Layer:
    """The layer beneath `head`. It starts at zero, and has a power of two of units, for Hadamard centres."""
    features = max(_FEWEST_FEATURES, 2 ** math.ceil(math.log2(head.units)))
    return keras.layers.Dense(features, kernel_initializer="zeros")


def batch_normalization() -> keras.Layer:
    """Keras's default momentum of 0.99 leaves the statistics far behind the weights in a short run."""
    return keras.layers.BatchNormalization(momentum=0.9, epsilon=1e-5)
