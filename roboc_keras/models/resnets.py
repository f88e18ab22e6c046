"""The residual networks of He et al. (2016, Section 4.2)."""

from collections.abc import Callable

import keras
from keras import layers

from roboc_keras.layers import OrthogonalDense
from roboc_keras.models.parts import CHANNELS_LAST, batch_normalization, conv2d, prelu, require_size

_COLOUR_MEAN = (0.4914, 0.4824, 0.4467)
_COLOUR_DEVIATION = (0.2471, 0.2435, 0.2617)


def resnet32(
    input_shape: tuple[int, int, int],
    classes: int = 10,
    *,
    depth: int = 32,
    scale: float = 10.0,
    head: keras.Layer | None = None,
    relu: bool = False,
) -> keras.Model:
    """The paper's network for CIFAR: three stages of n blocks, for any `depth` 6n + 2, and 64 features.

    It standardises its input with CIFAR-10's statistics.

    Args:
        head: takes the place of `OrthogonalDense(classes, scale)`.
        relu: the fast recipe's variant: ReLU, which fuses into the convolutions, in place of PReLU, and
            no activation after the last block, so that features can be negative.
    """
    blocks, remainder = divmod(depth - 2, 6)
    if remainder or blocks < 1:
        raise ValueError(f"A ResNet's depth must be 6n + 2, such as 8, 20, 32, 56 or 110, not {depth}.")
    require_size("resnet32", input_shape, 1)
    images = keras.Input(input_shape)
    activation = layers.ReLU if relu else lambda: prelu(4)
    x = _convolve(_standardise(images), 16)
    for filters in (16, 32, 64):
        for _ in range(blocks):
            x = _block(activation()(x), filters, activation)
    features = layers.GlobalAveragePooling2D(**CHANNELS_LAST)(x if relu else activation()(x))
    return keras.Model(images, (head or OrthogonalDense(classes, scale))(features), name=f"resnet{depth}")


def _standardise(images: keras.KerasTensor) -> keras.KerasTensor:
    if images.shape[-1] != 3:
        return layers.Rescaling(4.0, offset=-2.0)(images)
    return layers.Normalization(mean=_COLOUR_MEAN, variance=[value**2 for value in _COLOUR_DEVIATION])(images)


def _block(x: keras.KerasTensor, filters: int, activation: Callable[[], keras.Layer]) -> keras.KerasTensor:
    stride, shortcut = 1, x
    if x.shape[-1] != filters:
        stride = 2
        shortcut = conv2d(filters, 1, strides=2, use_bias=False, kernel_initializer="he_normal")(x)
    residual = _convolve(activation()(_convolve(x, filters, stride)), filters)
    return layers.Add()([residual, shortcut])


def _convolve(x: keras.KerasTensor, filters: int, stride: int = 1) -> keras.KerasTensor:
    x = conv2d(filters, 3, stride, padding="same", use_bias=False, kernel_initializer="he_normal")(x)
    return batch_normalization()(x)
