"""Changes to a model's steps that save passes over memory and leave its function as it is."""

from collections import Counter
from collections.abc import Callable
from dataclasses import replace

import tensorflow as tf

from roboc_keras.forward import winograd
from roboc_keras.forward.execution import PReluIfNegative, WinogradConv
from roboc_keras.network import Step
from roboc_keras.network import operations as ops


def optimised(steps: list[Step], dtype: str) -> list[Step]:
    return in_dtype(_rewritten(shortened(steps), _prelu_after_pooling), dtype)


def shortened(steps: list[Step]) -> list[Step]:
    """`steps` with scalings folded into the kernels before them, and activations after max-pooling."""
    return _rewritten(steps, _shorter)


def in_dtype(steps: list[Step], dtype: str) -> list[Step]:
    """`steps` with their kernels in `dtype`. The other operations follow their inputs."""
    return [replace(step, operation=_cast(step.operation, dtype)) for step in steps]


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


def _cast(operation: ops.Operation, dtype: str) -> ops.Operation:
    if not isinstance(operation, ops.Linear) or getattr(operation, "always_float32", False):
        return operation
    bias = None if operation.bias is None else tf.cast(operation.bias, dtype)
    return replace(operation, kernel=tf.cast(operation.kernel, dtype), bias=bias)


def _winograd(step: Step) -> ops.Operation:
    match step.operation, step.shape:
        case ops.Conv(kernel, bias, (1, 1), "same", (1, 1), groups=1), (int(height), int(width), _):
            usual = kernel.dtype == tf.float32 and kernel.shape[:2] == (3, 3)
            if usual and winograd.pays((height, width), min(kernel.shape[2:])):
                return WinogradConv(winograd.transformed(kernel), bias)
    return step.operation


def _embedded(operation: ops.Operation) -> ops.Operation:
    arrays = {name: value.numpy() for name, value in vars(operation).items() if isinstance(value, tf.Tensor)}
    if isinstance(operation, ops.PRelu) and (slope := arrays["slope"]).ndim == 0 and 0 <= slope <= 1:
        return ops.Relu(negative_slope=float(slope))
    return replace(operation, **{name: tf.constant(array) for name, array in arrays.items()})


def _rewritten(steps: list[Step], rule: Callable[[Step, Step], list[Step] | None]) -> list[Step]:
    """Replace a step and its only reader by the chain that `rule` makes of them. The wiring is done here."""
    uses = Counter(number for step in steps for number in step.inputs)
    result: list[Step] = []
    numbers = [0]
    for step in steps:
        inputs = tuple(numbers[number] for number in step.inputs)
        chain, source = [step], inputs[0]
        sole_reader = len(inputs) == 1 and source > 0 and uses[step.inputs[0]] == 1
        if sole_reader and (replacement := rule(result[source - 1], step)):
            first, *chain = replacement
            result[source - 1] = replace(first, inputs=result[source - 1].inputs)
        for link in chain:
            result.append(replace(link, inputs=inputs))
            inputs = (len(result),)
        numbers.append(inputs[0])
    return result


def _shorter(first: Step, second: Step) -> list[Step] | None:
    match first.operation, second.operation:
        case ops.Linear() as linear, ops.Affine() as affine if folded := _folded(linear, affine):
            return [replace(first, operation=folded)]
        case ops.Monotone(), ops.Maximum():
            return [second, replace(first, shape=second.shape)]
    return None


def _prelu_after_pooling(first: Step, second: Step) -> list[Step] | None:
    """A negative slope must act before pooling. It leaves nothing negative, so acting again does no harm."""
    match first.operation, second.operation:
        case ops.PRelu(slope), ops.Maximum() if slope.shape.rank == 0:
            return [
                replace(first, operation=PReluIfNegative(slope)),
                second,
                replace(first, shape=second.shape),
            ]
    return None


def _folded(linear: ops.Linear, affine: ops.Affine) -> ops.Linear | None:
    """One `Linear` for both, if `affine` treats all positions of a channel alike."""
    # A depthwise kernel spreads its output channels over its last two axes.
    channels = linear.kernel.shape[-2 if isinstance(linear, ops.DepthwiseConv) else -1 :]
    count = channels.num_elements()
    if any(
        constant.shape not in ([], [1], [count]) for constant in (affine.scale, affine.offset, affine.mean)
    ):
        return None
    scale = tf.broadcast_to(affine.scale, [count])
    bias = ((0.0 if linear.bias is None else linear.bias) - affine.mean) * scale + affine.offset
    return replace(linear, kernel=linear.kernel * tf.reshape(scale, channels), bias=bias)
