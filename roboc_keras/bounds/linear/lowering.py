"""From a network's steps to its `Graph`."""

import functools
import math
from collections import Counter
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np
import tensorflow as tf
from scipy import sparse

from roboc_keras.bounds import rounding
from roboc_keras.bounds.linear import maps
from roboc_keras.bounds.linear.functions import Kink, function_of
from roboc_keras.bounds.linear.graph import Activation, Graph, Node, Sum
from roboc_keras.bounds.linear.rows import Shape
from roboc_keras.forward.execution import apply
from roboc_keras.network import Rules, Step, rule_for
from roboc_keras.network import operations as ops

MOST_VALUES = 2**21
"""In all layers together, for one image."""
MOST_WEIGHTS = 2**25
_ONE = np.ones((), np.float32)


class TooLarge(ValueError):
    def __init__(self) -> None:
        super().__init__(
            f"Linear bounds and branching take networks of up to {MOST_VALUES:,} values per image and "
            f"{MOST_WEIGHTS:,} weights, and this one is larger."
        )


def graph_of(steps: list[Step], image_shape: Shape) -> Graph:
    """Raises `TooLarge`."""
    builder = _Builder(steps, image_shape)
    return Graph(builder.nodes, builder.numbers[-1])


class _Builder:
    """Each rule adds the nodes of one operation, and returns the number of its result."""

    def __init__(self, steps: list[Step], image_shape: Shape) -> None:
        self.nodes: list[Node] = []
        self.values = self.weights = 0
        self.numbers = [self.add(Node(image_shape, ()))]
        readers = Counter(source for step in steps for source in step.inputs)
        for index, step in enumerate(steps):
            inputs = [self.numbers[source] for source in step.inputs]
            # A rule may replace the last node if this step alone reads it.
            is_newest = step.inputs == (index,) and inputs == [len(self.nodes) - 1]
            self.previous = (
                steps[index - 1].operation if index and is_newest and readers[index] == 1 else None
            )
            # Two images, since oneDNN is far slower on one.
            result = apply(step.operation, *(tf.zeros((2, *self.nodes[i].shape)) for i in inputs))
            self.shape: Shape = tuple(result.shape[1:])
            self.numbers.append(rule_for(RULES, step.operation)(self, step.operation, *inputs))

    def add(self, node: Node) -> int:
        self.nodes.append(node)
        self.count(values=math.prod(node.shape))
        return len(self.nodes) - 1

    def count(self, values: int = 0, weights: int = 0) -> None:
        self.values += values
        self.weights += weights
        if self.values > MOST_VALUES or self.weights > MOST_WEIGHTS:
            raise TooLarge

    def pop(self) -> Node:
        self.count(values=-math.prod(self.nodes[-1].shape))
        return self.nodes.pop()

    def sum(self, parts: list[tuple[maps.Map, int]], **fields: Any) -> int:
        linears, inputs = zip(*parts, strict=True)
        before = [node for source in inputs if isinstance(node := self.nodes[source], Sum)]
        fields.setdefault("fused", max((node.terms + node.fused for node in before), default=0))
        return self.add(Sum(linears[0].target, inputs, linears, **fields))

    def scaled(self, source: int, factor: Any) -> tuple[maps.Map, int]:
        shape, factor = self.nodes[source].shape, np.asarray(factor, np.float32)
        kernel = factor.reshape(()) if factor.size == 1 else np.broadcast_to(factor, shape).copy()
        return maps.Scale(kernel, shape, shape), source

    def reshaped(self, source: int, shape: Shape) -> int:
        own = self.nodes[source].shape
        return source if own == shape else self.sum([(maps.Reshape(_ONE, own, shape), source)])

    def copied(self, source: int, arrange: Callable[[np.ndarray], Any]) -> tuple[maps.Map, int]:
        """The map that does to a value what `arrange` does to an array of its shape."""
        shape = self.nodes[source].shape
        ranks = np.arange(1.0, math.prod(shape) + 1).reshape(shape)
        return maps.Sparse.copying(np.asarray(arrange(ranks)).astype(int) - 1, shape), source

    def broadcast(self, source: int) -> int:
        """As Keras merges: a value of lower rank first gains axes at the front."""
        if self.nodes[source].shape == self.shape:
            return source
        return self.sum([self.copied(source, lambda ranks: np.broadcast_to(ranks, self.shape))])

    def as_image(self, source: int, channels_first: bool, change: Callable[[int, Shape], int]) -> int:
        """Apply `change(node, shape of its result)`, which wants (height, width, channels), to any layout."""
        shape = (*self.shape[1:], self.shape[0]) if channels_first else self.shape
        if channels_first:
            source = self.sum([self.copied(source, lambda ranks: np.moveaxis(ranks, 0, -1))])
        source = self.reshaped(source, _in_two_dimensions(self.nodes[source].shape, 3))
        result = self.reshaped(change(source, _in_two_dimensions(shape, 3)), shape)
        return self.sum([self.copied(result, lambda x: np.moveaxis(x, -1, 0))]) if channels_first else result


def _in_two_dimensions(sizes: tuple[int, ...], length: int = 2) -> Shape:
    return (1,) * (length - len(sizes)) + tuple(sizes)


def _window(kernel: np.ndarray, source: Shape, target: Shape, strides: Shape, dilation: Shape) -> maps.Window:
    """With as much padding as `target` needs, of which the smaller half comes first."""
    strides, dilation = _in_two_dimensions(strides), _in_two_dimensions(dilation)
    axes = zip(kernel.shape[:2], dilation, strides, source[:2], target[:2], strict=True)
    origin = tuple(-(max((n - 1) * s + (k - 1) * d + 1 - size, 0) // 2) for k, d, s, size, n in axes)
    return maps.Window(kernel, source, target, strides, origin, dilation)


def _product_fields(linear: ops.Linear) -> dict[str, Any]:
    bias = 0.0 if linear.bias is None else np.asarray(linear.bias, np.float64)
    return {"terms": rounding.terms_of(linear), "fused": 0, "bias": bias, "bias_size": abs(bias)}


def _dense(builder: _Builder, dense: ops.Dense, source: int) -> int:
    builder.count(weights=math.prod(dense.kernel.shape))
    linear = maps.Dense(np.asarray(dense.kernel), builder.nodes[source].shape, builder.shape)
    return builder.sum([(linear, source)], **_product_fields(dense))


def _convolution(builder: _Builder, conv: ops.Conv | ops.DepthwiseConv, source: int) -> int:
    """Groups, and so depthwise kernels too, become blocks of a full kernel."""
    window, inputs, outputs = conv.kernel.shape[:-2], builder.nodes[source].shape[-1], builder.shape[-1]
    builder.count(weights=math.prod(window) * inputs * outputs)
    groups = conv.groups if isinstance(conv, ops.Conv) else inputs
    blocks = np.reshape(conv.kernel, (-1, 1, inputs // groups, groups, outputs // groups))
    kernel = blocks * np.eye(groups, dtype=np.float32)[:, None, :, None]
    kernel = kernel.reshape(*_in_two_dimensions(tuple(window)), inputs, outputs)

    def convolve(source: int, shape: Shape) -> int:
        linear = _window(kernel, builder.nodes[source].shape, shape, conv.strides, conv.dilation)
        return builder.sum([(linear, source)], **_product_fields(conv))

    return builder.as_image(source, False, convolve)


def _affine(builder: _Builder, affine: ops.Affine, source: int) -> int:
    constants = (np.asarray(x, np.float64) for x in (affine.scale, affine.offset, affine.mean))
    scale, offset, mean = (x[0] if x.ndim > len(builder.shape) else x for x in constants)  # Without a batch.
    bias, bias_size = offset - mean * scale, abs(offset) + abs(mean * scale)
    node = builder.nodes[source]
    folds = isinstance(builder.previous, ops.Linear) and scale.ndim <= 1 and node.shape == builder.shape
    if not (folds and isinstance(node, Sum) and node.terms):
        parts = [builder.scaled(builder.broadcast(source), scale)]
        return builder.sum(parts, terms=1, bias=bias, bias_size=bias_size)
    builder.pop()
    linear = replace(node.maps[0], kernel=(node.maps[0].kernel * scale).astype(np.float32))
    bias, bias_size = bias + node.bias * scale, bias_size + node.bias_size * abs(scale)
    return builder.add(replace(node, maps=(linear,), bias=bias, bias_size=bias_size))


def _activation(builder: _Builder, operation: ops.Operation, source: int) -> int:
    return builder.add(Activation(builder.shape, (source,), function_of(operation, builder.shape)))


def _merge(builder: _Builder, operation: ops.Add | ops.Average, *sources: int) -> int:
    factor = 1 / len(sources) if isinstance(operation, ops.Average) else 1
    return builder.sum([builder.scaled(builder.broadcast(i), factor) for i in sources], terms=len(sources))


def _average_pool(builder: _Builder, pool: ops.AveragePool, source: int) -> int:
    def average(source: int, shape: Shape) -> int:
        ones = np.ones(_in_two_dimensions(pool.size), np.float32)
        total = _window(ones, builder.nodes[source].shape, shape, pool.strides, (1, 1))
        counts = total(np.ones((1, *total.source)))[0]  # Padding does not count.
        return builder.sum(
            [builder.scaled(builder.sum([(total, source)], terms=ones.size), 1 / counts)], terms=1
        )

    return builder.as_image(source, pool.data_format == "channels_first", average)


def _global_average_pool(builder: _Builder, pool: ops.GlobalAveragePool, source: int) -> int:
    shape, channels = builder.nodes[source].shape, math.prod(builder.shape)
    count = math.prod(shape) // channels
    factors = [np.full((1, count), 1 / count), sparse.eye_array(channels)]
    kernel = sparse.csr_array(sparse.kron(*factors[:: 1 if 1 in pool.axes else -1]), dtype=np.float32)
    return builder.sum([(maps.Sparse(kernel, shape, builder.shape), source)], terms=count)


def _maximum(builder: _Builder, pool: ops.MaxPool | ops.GlobalMaxPool, source: int) -> int:
    """A rising activation before the pooling is moved after it, where it has fewer units."""
    if isinstance(builder.previous, ops.Monotone):
        activation, builder.previous = builder.previous, None
        return _activation(builder, activation, _maximum(builder, pool, builder.pop().inputs[0]))
    if isinstance(pool, ops.MaxPool):
        first, size, strides = pool.data_format == "channels_first", pool.size, pool.strides
        return builder.as_image(source, first, functools.partial(_max_pool, builder, size, strides))
    shape, result, first = builder.nodes[source].shape, builder.shape, 1 not in pool.axes
    size = tuple(shape[axis - 1] for axis in pool.axes)
    builder.shape = tuple(1 if axis in pool.axes else n for axis, n in enumerate(shape, 1))
    pooled = builder.as_image(source, first, functools.partial(_max_pool, builder, size, size))
    builder.shape = result
    return builder.reshaped(pooled, result)


def _max_pool(builder: _Builder, size: Shape, strides: Shape, source: int, target: Shape) -> int:
    """A tournament down each window, and one across, in which max(a, b) = b + relu(a - b)."""
    size, strides = _in_two_dimensions(size), _in_two_dimensions(strides)
    for axis in (0, 1):
        shape = builder.nodes[source].shape
        result = (*shape[:axis], target[axis], *shape[axis + 1 :])
        padding = max((target[axis] - 1) * strides[axis] + size[axis] - shape[axis], 0)
        step = (strides[0], 1) if axis == 0 else (1, strides[1])
        entrants = []
        for tap in range(size[axis]):
            if padding:  # The pixel at the edge stands in for those beyond it.
                picks = np.arange(target[axis]) * strides[axis] + tap - padding // 2
                part = builder.copied(
                    source, functools.partial(np.take, indices=picks, axis=axis, mode="clip")
                )
            else:
                origin = (tap, 0) if axis == 0 else (0, tap)
                part = maps.Window(_ONE.reshape(1, 1), shape, result, step, origin), source
            entrants.append(builder.sum([part]))
        while len(entrants) > 1:
            a, b, *entrants = entrants
            difference = builder.sum([builder.scaled(a, 1), builder.scaled(b, -1)])
            excess = builder.add(
                Activation(result, (difference,), Kink(np.zeros((), np.float32)), in_maximum=True)
            )
            entrants.append(builder.sum([builder.scaled(b, 1), builder.scaled(excess, 1)], maximum_of=(a, b)))
        (source,) = entrants
    return source


def _pad(builder: _Builder, pad: ops.Pad, source: int) -> int:
    if len(builder.shape) != 3 or any(pad.amounts[-1]):
        return _rearrangement(builder, pad, source)
    origin = tuple(-before for before, _ in pad.amounts[:2])
    shape = builder.nodes[source].shape
    return builder.sum([(maps.Window(_ONE.reshape(1, 1), shape, builder.shape, origin=origin), source)])


def _rearrangement(builder: _Builder, operation: ops.Rearrangement, *sources: int) -> int:
    """Where each entry goes is found by running the operation on the entries' numbers."""

    def arrange(index: int, ranks: np.ndarray) -> np.ndarray:
        inputs = [ranks if i == index else np.zeros(builder.nodes[s].shape) for i, s in enumerate(sources)]
        return apply(operation, *(tf.constant(x[None], tf.float32) for x in inputs)).numpy()[0]

    return builder.sum([builder.copied(s, functools.partial(arrange, i)) for i, s in enumerate(sources)])


RULES: Rules = {
    ops.Dense: _dense,
    ops.Conv: _convolution,
    ops.DepthwiseConv: _convolution,
    ops.Affine: _affine,
    ops.Monotone: _activation,
    ops.SelfGated: _activation,
    ops.PRelu: _activation,
    ops.Add: _merge,
    ops.Average: _merge,
    ops.AveragePool: _average_pool,
    ops.GlobalAveragePool: _global_average_pool,
    ops.Maximum: _maximum,
    ops.Reshape: lambda builder, _, source: builder.reshaped(source, builder.shape),
    ops.Pad: _pad,
    ops.Rearrangement: _rearrangement,
}
