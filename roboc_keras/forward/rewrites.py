"""Changes to a model's steps that save passes over memory and leave its function as it is."""

from collections import Counter
from collections.abc import Callable
from dataclasses import replace
from functools import partial

import tensorflow as tf

from roboc_keras.forward import winograd
from roboc_keras.forward.convolution import Convolution
from roboc_keras.forward.operations import (
    Activation,
    Affine,
    Linear,
    MaxPool,
    Operation,
    PReLU,
    Step,
    Unbounded,
)
from roboc_keras.forward.pooling import Pooling
from roboc_keras.layers import CenterDense


def optimised(steps: list[Step], dtype: str) -> list[Step]:
    return in_dtype(_rewritten(shortened(steps), _prelu_after_pooling), dtype)


def shortened(steps: list[Step]) -> list[Step]:
    """`steps` with scalings folded into the kernels before them, and activations after max-pooling."""
    return _rewritten(steps, _shorter)


def in_dtype(steps: list[Step], dtype: str) -> list[Step]:
    """`steps` with their kernels in `dtype`. The other operations follow their inputs."""
    return [_cast(step, dtype) for step in steps]


def with_winograd(steps: list[Step]) -> list[Step]:
    """`steps` with wide float32 3×3 convolutions done by Winograd's algorithm. A GPU picks its own."""
    if tf.config.get_visible_devices("GPU"):
        return steps
    return [replace(step, operation=_winograd(step)) for step in steps]


def embedded(steps: list[Step]) -> list[Step]:
    """`steps`, which were made eagerly, with their weights as constants of the current graph.

    oneDNN then lays each kernel out once and not at every call, and a known slope can use a fused operation.
    """
    return [replace(step, operation=_embedded(step.operation)) for step in steps]


def with_stock_gradients(steps: list[Step]) -> list[Step]:
    """`steps` without our faster gradients, which a loaded SavedModel cannot take inside a `tf.cond`."""
    return [replace(step, operation=_plain(step.operation)) for step in steps]


def _winograd(step: Step) -> Operation:
    linear, node = step.operation, step.call.node
    if not isinstance(linear, Linear) or linear.product != Convolution((1, 1), "same") or node is None:
        return linear
    size, kernel = node.input_tensors[0].shape[1:3], linear.kernel
    usual = kernel.dtype == tf.float32 and kernel.shape[:2] == (3, 3) and None not in size
    if (
        usual
        and step.call.layer.data_format == "channels_last"
        and winograd.pays(size, min(kernel.shape[2:]))
    ):
        return replace(linear, product=winograd.convolve, kernel=winograd.transformed(kernel))
    return linear


def _plain(operation: Operation) -> Operation:
    match operation:
        case Linear(product=Convolution() as convolution):
            return replace(operation, product=convolution.plain)
        case MaxPool(function=Pooling() as pooling):
            return MaxPool(pooling.plain)
    return operation


def _embedded(operation: Operation) -> Operation:
    arrays = {name: value.numpy() for name, value in vars(operation).items() if tf.is_tensor(value)}
    if isinstance(operation, PReLU) and (slope := arrays["slope"]).ndim == 0 and 0 <= slope <= 1:
        return Activation(partial(tf.nn.leaky_relu, alpha=float(slope)))
    return replace(operation, **{name: tf.constant(array) for name, array in arrays.items()})


def _rewritten(
    steps: list[Step], rule: Callable[[Operation, Operation], list[Operation] | None]
) -> list[Step]:
    """Replace two consecutive operations by what `rule` makes of them, where nothing else reads the first."""
    uses = Counter(number for step in steps for number in step.inputs)
    result: list[Step] = []
    numbers = [0]
    for step in steps:
        inputs = tuple(numbers[number] for number in step.inputs)
        operations: list[Operation] = [step.operation]
        source = inputs[0]
        sole_reader = len(inputs) == 1 and source > 0 and uses[step.inputs[0]] == 1
        if sole_reader and (replacement := rule(result[source - 1].operation, step.operation)):
            first, *operations = replacement
            result[source - 1] = replace(result[source - 1], operation=first)
        for operation in operations:
            result.append(Step(operation, inputs, step.call))
            inputs = (len(result),)
        numbers.append(inputs[0])
    return result


def _shorter(first: Operation, second: Operation) -> list[Operation] | None:
    match first, second:
        case Linear() as linear, Affine() as affine:
            return _folded(linear, affine)
        case Activation(), MaxPool():
            return [second, first]
    return None


def _prelu_after_pooling(first: Operation, second: Operation) -> list[Operation] | None:
    if isinstance(first, PReLU) and first.slope.shape.rank == 0 and isinstance(second, MaxPool):
        return [Unbounded(partial(_if_not_monotone, first)), second, first]
    return None


def _if_not_monotone(prelu: PReLU, x: tf.Tensor) -> tf.Tensor:
    """A negative slope must act before pooling. It leaves nothing negative, so acting again does no harm."""
    return tf.cond(prelu.slope < 0, lambda: prelu(x), lambda: x)


def _folded(linear: Linear, affine: Affine) -> list[Operation] | None:
    """One `Linear` for both, if `affine` treats all positions of a channel alike."""
    if any(constant.shape.rank > 1 for constant in (affine.scale, affine.offset, affine.mean)):
        return None
    shape = linear.kernel.shape
    # A depthwise kernel spreads its output channels over its last two axes.
    channels = shape[-2:] if linear.depthwise else shape[-1:]
    count = channels.num_elements()
    if any(c.shape.num_elements() not in (1, count) for c in (affine.scale, affine.offset, affine.mean)):
        return None
    scale = tf.broadcast_to(affine.scale, [count])
    bias = ((0.0 if linear.bias is None else linear.bias) - affine.mean) * scale + affine.offset
    return [replace(linear, kernel=linear.kernel * tf.reshape(scale, channels), bias=bias)]


def _cast(step: Step, dtype: str) -> Step:
    linear = step.operation
    # Our head is too small to matter for speed, and bfloat16 would round the logits to three digits.
    if not isinstance(linear, Linear) or isinstance(step.call.layer, CenterDense):
        return step
    bias = None if linear.bias is None else tf.cast(linear.bias, dtype)
    return replace(step, operation=replace(linear, kernel=tf.cast(linear.kernel, dtype), bias=bias))
