"""The few kinds of arithmetic that most layers come down to. Each holds its weights as tensors."""

from collections.abc import Callable
from dataclasses import dataclass, field

import tensorflow as tf

from roboc_keras.forward.prelu import prelu
from roboc_keras.network.graph import Call

Function = Callable[[tf.Tensor], tf.Tensor]


@dataclass(frozen=True)
class Linear:
    """`product(x, kernel) + bias`, in the kernel's dtype. The result's channels come last."""

    product: Callable[[tf.Tensor, tf.Tensor], tf.Tensor]
    kernel: tf.Tensor
    bias: tf.Tensor | None
    depthwise: bool = False

    def __call__(self, x: tf.Tensor) -> tf.Tensor:
        y = self.product(tf.cast(x, self.kernel.dtype), self.kernel)
        # oneDNN fuses `bias_add` into the product, but not `+`.
        return y if self.bias is None else tf.nn.bias_add(y, self.bias)


@dataclass(frozen=True)
class Affine:
    """`(x - mean) * scale + offset`, with constants that broadcast against `x`."""

    scale: tf.Tensor = field(default_factory=lambda: tf.ones([]))
    offset: tf.Tensor = field(default_factory=lambda: tf.zeros([]))
    mean: tf.Tensor = field(default_factory=lambda: tf.zeros([]))

    def __call__(self, x: tf.Tensor) -> tf.Tensor:
        return x * tf.cast(self.scale, x.dtype) + tf.cast(self.offset - self.mean * self.scale, x.dtype)


@dataclass(frozen=True)
class Activation:
    """A non-decreasing function of each element. It is `exact` if it never rounds."""

    function: Function
    exact: bool = False

    def __call__(self, x: tf.Tensor) -> tf.Tensor:
        return self.function(x)


@dataclass(frozen=True)
class PReLU:
    """`x` where it is positive and `slope * x` elsewhere. The slope may be negative or above 1."""

    slope: tf.Tensor

    def __call__(self, x: tf.Tensor) -> tf.Tensor:
        return prelu(x, self.slope)


@dataclass(frozen=True)
class MaxPool:
    function: Function

    def __call__(self, x: tf.Tensor) -> tf.Tensor:
        return self.function(x)


@dataclass(frozen=True)
class Routing:
    """Copies, sums or averages of its inputs: linear, with no constant and no negative coefficient.

    `terms(x)` is the most values that go into one result. It is None if values are only moved.
    """

    function: Callable[..., tf.Tensor]
    terms: Callable[[tf.Tensor], int | tf.Tensor] | None = None

    def __call__(self, *inputs: tf.Tensor) -> tf.Tensor:
        narrowest = min((x.dtype for x in inputs), key=lambda dtype: dtype.size)
        return self.function(*(tf.cast(x, narrowest) for x in inputs))


@dataclass(frozen=True)
class Unbounded:
    """Anything else that works in its input's dtype."""

    function: Function

    def __call__(self, x: tf.Tensor) -> tf.Tensor:
        return self.function(x)


@dataclass(frozen=True)
class Softmax:
    """Softmax or log-softmax over the last axis, in float32."""

    function: Function

    def __call__(self, x: tf.Tensor) -> tf.Tensor:
        return self.function(tf.cast(x, tf.float32))


@dataclass(frozen=True)
class Opaque:
    """A layer that is left to Keras."""

    call: Call
    training: bool

    def __call__(self, *inputs: tf.Tensor) -> tf.Tensor:
        return self.call(*inputs, training=self.training)


Operation = Linear | Affine | Activation | PReLU | MaxPool | Routing | Softmax | Unbounded | Opaque


@dataclass(frozen=True)
class Step:
    """One operation of a model. Value 0 is the input, and value `n + 1` the result of step `n`."""

    operation: Operation
    inputs: tuple[int, ...]
    call: Call
    """Where it came from."""


def finished_after(steps: list[Step]) -> list[set[int]]:
    """For each step, the values that it is the last to read. Eager execution frees them there."""
    last = {number: index for index, step in enumerate(steps) for number in step.inputs}
    return [{number for number in step.inputs if last[number] == index} for index, step in enumerate(steps)]


def dense_product(x: tf.Tensor, kernel: tf.Tensor) -> tf.Tensor:
    return tf.matmul(x, kernel)
