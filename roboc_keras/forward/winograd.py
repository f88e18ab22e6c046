"""3×3 convolution by Winograd's algorithm F(4×4, 3×3) (Lavin and Gray, 2016).

Each 4×4 tile of the output takes 36 products per pair of channels, in place of 144. Every stage is a
matrix product, so the gradients to the input and to the kernel save as much. It rounds about ten times
more than a direct sum, which rules it out for half precision and for anything that a certificate covers.
"""

import math

import numpy as np
import tensorflow as tf

_TILE = 4
_POINTS = (0.0, 1.0, -1.0, 0.5, -2.0)
"""Where the polynomials are evaluated, besides infinity. These round less than the usual ±2."""
_SPAN = len(_POINTS) + 1
_FEWEST_CHANNELS = 96
_CHANNELS_PER_ROW = 6
"""The transforms cost in proportion to the image's side, and the products in proportion to its channels."""


def pays(size: tuple[int, int], channels: int) -> bool:
    """Whether it is faster than oneDNN's direct convolution, for an input of `size` (height, width)."""
    height, width = size
    products = _SPAN**2 * math.ceil(height / _TILE) * math.ceil(width / _TILE)
    wide = channels >= max(_FEWEST_CHANNELS, _CHANNELS_PER_ROW * max(height, width))
    return wide and 2 * products <= 9 * height * width


def transformed(kernel: tf.Tensor) -> tf.Tensor:
    """A `(3, 3, inputs, outputs)` kernel in the form that `convolve` takes."""
    both_axes = tf.constant(np.kron(_evaluation(3), _evaluation(3)), kernel.dtype)
    return tf.reshape(both_axes @ tf.reshape(kernel, [9, -1]), [_SPAN, 1, _SPAN, *kernel.shape[2:]])


def convolve(x: tf.Tensor, kernel: tf.Tensor) -> tf.Tensor:
    """`tf.nn.conv2d` with stride 1 and "SAME" padding, for a `transformed` kernel."""
    _, height, width, inputs = x.shape
    split_rows, join_rows = _tilings(height)
    split_columns, join_columns = _tilings(width)
    rows, columns = split_rows.shape[0], split_columns.shape[0]
    # With the image's axes first, each transform is one product and needs no gather.
    y = split_rows @ tf.reshape(tf.transpose(x, [1, 2, 0, 3]), [height, -1])
    y = split_columns @ tf.reshape(y, [rows, width, -1])
    y = tf.reshape(y, [_SPAN, rows // _SPAN, _SPAN, -1, inputs]) @ kernel
    y = join_columns @ tf.reshape(y, [rows, columns, -1])
    y = join_rows @ tf.reshape(y, [rows, -1])
    y = tf.transpose(tf.reshape(y, [height, width, -1, kernel.shape[-1]]), [2, 0, 1, 3])
    return tf.ensure_shape(y, [*x.shape[:3], kernel.shape[-1]])


def _evaluation(coefficients: int) -> np.ndarray:
    """The matrix from a polynomial's coefficients to its values at the points."""
    return np.vstack([np.vander(_POINTS, coefficients, increasing=True), np.eye(coefficients)[-1]])


def _tilings(length: int) -> tuple[tf.Tensor, tf.Tensor]:
    """Along one axis: from the pixels to every tile's transform, and from the products back to pixels."""
    tiles = math.ceil(length / _TILE)
    split, join = np.zeros((_SPAN, tiles, _TILE * tiles + 2)), np.zeros((_TILE * tiles, _SPAN, tiles))
    for tile in range(tiles):
        first = _TILE * tile
        split[:, tile, first : first + _SPAN] = np.linalg.inv(_evaluation(_SPAN)).T
        join[first : first + _TILE, :, tile] = _evaluation(_TILE).T
    # The padding is zero, so its columns are left out.
    return (
        tf.constant(split[:, :, 1 : length + 1].reshape(-1, length), tf.float32),
        tf.constant(join[:length].reshape(length, -1), tf.float32),
    )
