"""2-D convolution, with a faster gradient for inputs that have few channels."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import tensorflow as tf

_BLOCK_SIDES = {1: 4, 2: 2, 3: 2, 4: 2}
"""For each number of channels, the side of a square of pixels that holds up to 16 values.

oneDNN computes 16 channels at once and takes as long for fewer, so the usual gradient to a grey image wastes
15/16 of its work."""


@dataclass(frozen=True)
class Convolution:
    """The product of a `Conv2D` that has neither groups nor dilation."""

    strides: tuple[int, int]
    padding: str

    def __call__(self, x: tf.Tensor, kernel: tf.Tensor) -> tf.Tensor:
        block = _BLOCK_SIDES.get(kernel.shape[2])
        if not block or any(block % stride for stride in self.strides) or None in x.shape[1:]:
            return self.plain(x, kernel)

        @tf.custom_gradient
        def convolve(x: tf.Tensor, kernel: tf.Tensor) -> tuple[tf.Tensor, Callable[..., Any]]:
            def gradients(gradient: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
                gradient = tf.ensure_shape(gradient, y.shape)
                to_kernel = tf.raw_ops.Conv2DBackpropFilter(
                    input=x,
                    filter_sizes=kernel.shape,
                    out_backprop=gradient,
                    strides=[1, *self.strides, 1],
                    padding=self.padding.upper(),
                )
                return self.input_gradient(gradient, kernel, x.shape[1:3]), to_kernel

            y = self.plain(x, kernel)
            return y, gradients

        return convolve(x, kernel)

    def plain(self, x: tf.Tensor, kernel: tf.Tensor) -> tf.Tensor:
        return tf.nn.conv2d(x, kernel, self.strides, self.padding.upper())

    def input_gradient(self, gradient: tf.Tensor, kernel: tf.Tensor, size: tuple[int, int]) -> tf.Tensor:
        """The gradient to an input of `size` (height, width), given the `gradient` to the output.

        It is itself a convolution, which here gives a whole block of pixels as the channels of one output.
        """
        channels, filters = kernel.shape[2:]
        block = _BLOCK_SIDES[channels]
        paddings: list[list[int]] = []
        # Going backwards keeps the axis numbers valid, as each axis becomes two: (reach, block).
        for axis in (1, 0):
            length, taps, stride = size[axis], kernel.shape[axis], self.strides[axis]
            outputs = gradient.shape[axis + 1]
            before = max((outputs - 1) * stride + taps - length, 0) // 2 if self.padding == "same" else 0
            # Output j, counted from the block, reads its pixel u through tap u + before - stride j.
            first, last = -((taps - 1 - before) // stride), (block - 1 + before) // stride
            table = [[u + before - stride * j for u in range(block)] for j in range(first, last + 1)]
            # Taps that do not exist point at a slice of zeros.
            kernel = tf.pad(kernel, [[0, int(other == axis)] for other in range(kernel.shape.rank)])
            kernel = tf.gather(
                kernel, [[t if 0 <= t < taps else taps for t in row] for row in table], axis=axis
            )
            last_block = (length - 1) // block * (block // stride)
            paddings.insert(0, [-first, max(last_block + last + 1 - outputs, 0)])
        kernel = tf.transpose(kernel, [0, 2, 5, 1, 3, 4])
        kernel = tf.reshape(kernel, [*kernel.shape[:2], filters, block * block * channels])
        strides = [block // stride for stride in self.strides]
        blocks = tf.nn.conv2d(gradient, kernel, strides, [[0, 0], *paddings, [0, 0]])
        return tf.nn.depth_to_space(blocks, block)[:, : size[0], : size[1]]
