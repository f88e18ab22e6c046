"""The kinds of arithmetic that networks consist of. They hold weights and settings, and do nothing.

Axes are numbered with the batch as 0, and shapes leave the batch out. A base class gathers the operations
that most interpreters treat alike.
"""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import tensorflow as tf


@dataclass(frozen=True)
class Operation:
    """None of them mixes the examples of a batch, except `BatchNorm` and perhaps `Opaque`."""


@dataclass(frozen=True)
class Linear(Operation):
    """A product with `kernel`, plus `bias`. Channels come last, in the input and in the result."""

    kernel: tf.Tensor
    bias: tf.Tensor | None


@dataclass(frozen=True)
class Dense(Linear):
    always_float32: bool = False


@dataclass(frozen=True)
class Conv(Linear):
    """In one or two dimensions. The kernel is `(*window, inputs / groups, outputs)`."""

    strides: tuple[int, ...]
    padding: str
    dilation: tuple[int, ...]
    groups: int = 1


@dataclass(frozen=True)
class DepthwiseConv(Linear):
    """The kernel is `(*window, inputs, outputs per input)`."""

    strides: tuple[int, ...]
    padding: str
    dilation: tuple[int, ...]


@dataclass(frozen=True)
class Affine(Operation):
    """`(x - mean) * scale + offset`, with constants that broadcast. BatchNorm at inference is one."""

    scale: tf.Tensor = field(default_factory=lambda: tf.ones([]))
    offset: tf.Tensor = field(default_factory=lambda: tf.zeros([]))
    mean: tf.Tensor = field(default_factory=lambda: tf.zeros([]))


@dataclass(frozen=True)
class BatchNorm(Operation):
    """In training mode, with channels last. It assigns to the two variables of moving statistics."""

    scale: tf.Tensor
    offset: tf.Tensor
    epsilon: float
    momentum: float
    moving_mean: Any
    moving_variance: Any


class Monotone(Operation):
    """A non-decreasing function of each element."""


@dataclass(frozen=True)
class Relu(Monotone):
    """As `keras.activations.relu`, so also a leaky or a clipped one. A slope excludes a threshold."""

    negative_slope: float = 0.0
    max_value: float | None = None
    threshold: float = 0.0


@dataclass(frozen=True)
class Activation(Monotone):
    """Another monotone function of `keras.activations`, such as "tanh", with its further `arguments`."""

    name: str
    arguments: tuple[float, ...] = ()


@dataclass(frozen=True)
class SelfGated(Operation):
    """x · gate(x), which dips below zero: "gelu", "hard_silu", "mish" or "silu" of `keras.activations`."""

    name: str


@dataclass(frozen=True)
class PRelu(Operation):
    """`x` where it is positive and `slope * x` elsewhere. The slope may be negative or above 1."""

    slope: tf.Tensor


@dataclass(frozen=True)
class Softmax(Operation):
    """Over the last axis. `name` is "softmax" or "log_softmax"."""

    name: str


class Maximum(Operation):
    """Each result is the largest of some inputs."""


@dataclass(frozen=True)
class MaxPool(Maximum):
    size: tuple[int, ...]
    strides: tuple[int, ...]
    padding: str
    data_format: str


@dataclass(frozen=True)
class GlobalMaxPool(Maximum):
    axes: tuple[int, ...]
    keepdims: bool


class Sum(Operation):
    """Each result is a sum or an average of some inputs."""


@dataclass(frozen=True)
class AveragePool(Sum):
    size: tuple[int, ...]
    strides: tuple[int, ...]
    padding: str
    data_format: str


@dataclass(frozen=True)
class GlobalAveragePool(Sum):
    axes: tuple[int, ...]
    keepdims: bool


class Add(Sum):
    """Of several inputs, which broadcast. One of lower rank first gains axes just after the batch."""


class Average(Sum):
    """`Add`, divided by the number of inputs."""


class Rearrangement(Operation):
    """Each result is a copy of one input, or zero."""


@dataclass(frozen=True)
class Reshape(Rearrangement):
    shape: tuple[int | None, ...]
    """One size may be None, and takes what the others leave."""


@dataclass(frozen=True)
class Transpose(Rearrangement):
    axes: tuple[int, ...]
    """The order of all axes but the batch."""


@dataclass(frozen=True)
class Flip(Rearrangement):
    axis: int


@dataclass(frozen=True)
class Pad(Rearrangement):
    amounts: tuple[tuple[int, int], ...]
    """For each axis but the batch, the zeros to put before and after."""


@dataclass(frozen=True)
class Crop(Rearrangement):
    amounts: tuple[tuple[int, int], ...]
    """For each axis but the batch, the entries to cut from the start and from the end."""


@dataclass(frozen=True)
class Repeat(Rearrangement):
    times: tuple[int, ...]
    """For each axis but the batch, how often each entry appears."""


@dataclass(frozen=True)
class Concatenate(Rearrangement):
    axis: int


@dataclass(frozen=True)
class Opaque(Operation):
    """Code whose arithmetic we do not know: a layer, a whole model or a user's activation function."""

    function: Callable[..., Any]
