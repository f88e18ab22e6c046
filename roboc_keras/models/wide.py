"""The default network for all but small grey images."""

import math

import keras
from keras import layers

from roboc_keras.layers import OrthogonalDense
from roboc_keras.models.parts import CHANNELS_LAST, batch_normalization, conv2d, linear_features, require_size

WIDTH = 128
_CHANNEL_BLOCK = 16
"""oneDNN computes this many channels at once, and takes as long for fewer."""
_SMALLEST_MAP = 14
"""The stem reduces an image until its side is between this and twice this."""


def wide_cnn(
    input_shape: tuple[int, int, int],
    classes: int = 10,
    *,
    width: int = WIDTH,
    pooling: bool = False,
    scale: float = 10.0,
    head: keras.Layer | None = None,
) -> keras.Model:
    """A stem whose stride fits the image, then three residual stages of ⅜, 1 and 2 times `width` channels.

    It is wide and shallow because convolutions of few channels waste a processor. Thanks to the stem, a
    pass costs about the same from 16 to 512 pixels.

    Args:
        pooling: average the last map, which suits few images. Flattened, it learns faster from many.
        head: takes the place of `OrthogonalDense(classes, scale)`.
    """
    require_size("wide_cnn", input_shape, 1)
    head = head or OrthogonalDense(classes, scale)
    images = keras.Input(input_shape)
    # The first stage has the most pixels, so its channels cost the most.
    first = _CHANNEL_BLOCK * math.ceil(3 / 8 * width / _CHANNEL_BLOCK)
    x = _residual(_stem(layers.Rescaling(4.0, offset=-2.0)(images), first))
    x = _residual(_convolve(x, width, stride=2))
    x = _residual(_residual(_convolve(x, 2 * width, stride=2)))
    x = (layers.GlobalAveragePooling2D if pooling else layers.Flatten)(**CHANNELS_LAST)(x)
    return keras.Model(images, head(linear_features(head)(x)), name="wide_cnn")


def _stem(x: keras.KerasTensor, width: int) -> keras.KerasTensor:
    halvings = max(math.floor(math.log2(math.sqrt(x.shape[1] * x.shape[2]) / _SMALLEST_MAP)), 0)
    first = min(halvings, 2) if halvings < 5 else halvings - 2
    for later in range(halvings - first, -1, -1):
        stride, size = (2**first, 2**first + 2) if later == halvings - first else (2, 3)
        x = _convolve(x, max(width >> later, _CHANNEL_BLOCK), size, stride)
    return x


def _residual(x: keras.KerasTensor) -> keras.KerasTensor:
    return layers.Add()([x, _convolve(x, x.shape[-1])])


def _convolve(x: keras.KerasTensor, channels: int, size: int = 3, stride: int = 1) -> keras.KerasTensor:
    # Muon's steps have a fixed size, so small initial weights are soon forgotten.
    start = keras.initializers.VarianceScaling(1 / 3, distribution="uniform")
    x = conv2d(channels, size, stride, padding="same", use_bias=False, kernel_initializer=start)(x)
    return layers.Activation("silu")(batch_normalization()(x))
