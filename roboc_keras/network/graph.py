"""A Sequential, Functional or nested Keras model as a flat list of layer calls."""

import inspect
import weakref
from dataclasses import dataclass
from typing import Any

import keras

from roboc_keras.internals.keras import Functional, functional_of, has_mask, node_of, nodes_in_order

Shape = tuple[Any, ...]
"""Without the batch axis. None stands for a free size."""

_MISREAD: weakref.WeakSet[keras.Model] = weakref.WeakSet()


@dataclass(frozen=True)
class Call:
    """One use of a layer, or of a `keras.ops` operation. A shared layer has several.

    Values are numbered: 0 is the model's input, and `n + 1` is the result of call `n`.
    """

    layer: Any
    inputs: tuple[int, ...]
    node: Any = None
    """Keras's record of the arguments. None stands for one tensor and nothing else."""
    training: bool | None = None
    """The mode that the model's author fixed here or on an earlier call, as in `base(x, training=False)`."""

    def __call__(self, *tensors: Any, training: bool) -> Any:
        """Call the layer as the model would."""
        args, kwargs = self.arguments(*tensors)
        if isinstance(self.layer, keras.Layer):
            kwargs = {**kwargs, "training": self.mode(training)}
        return self.layer(*args, **kwargs)

    def arguments(self, *tensors: Any) -> tuple[Any, dict[str, Any]]:
        """The call's positional and keyword arguments, with `tensors` as its inputs."""
        if self.node is None:
            return tensors, {}
        symbols = map(id, self.node.input_tensors)
        return self.node.arguments.fill_in(dict(zip(symbols, tensors, strict=True)))

    def mode(self, training: bool) -> bool:
        return training if self.training is None else self.training

    @property
    def symbolic_inputs(self) -> list[keras.KerasTensor]:
        return self.node.input_tensors

    @property
    def input_shape(self) -> Shape:
        """That of the first input."""
        return tuple(self.symbolic_inputs[0].shape[1:])

    @property
    def output_shape(self) -> Shape:
        return tuple(self.node.outputs[0].shape[1:])

    @property
    def takes_only_inputs(self) -> bool:
        """Whether the call has no argument, such as a mask, besides its input and `training`."""
        if self.node is None:
            return True
        args, kwargs = self.node.arguments.args, self.node.arguments.kwargs
        given = [*args, *(value for key, value in kwargs.items() if key != "training" and value is not None)]
        return len(given) == 1 and all(isinstance(x, keras.KerasTensor) for x in keras.tree.flatten(given))


def calls(model: keras.Model) -> list[Call]:
    """The calls that `model` makes, in order, with nested models opened up. The last gives the output.

    A model that cannot be opened, such as a subclass with its own `call`, stays whole as one call.
    """
    reader = _Reader()
    reader.append(model, (0,))
    return reader.calls


def output_shapes(calls: list[Call], input_shape: Shape) -> list[Shape]:
    """The shape of each value, from 0 on, for an input that settles the model's free sizes."""
    values = [keras.KerasTensor((1, *input_shape))]
    for call in calls:
        inputs = [values[number] for number in call.inputs]
        if call.node is None:
            values.append(inputs[0])
        elif None in call.output_shape:
            args, kwargs = call.arguments(*inputs)
            values.append(call.layer.compute_output_spec(*args, **kwargs))
        else:
            values.append(keras.KerasTensor((1, *call.output_shape), call.node.outputs[0].dtype))
    return [tuple(value.shape[1:]) for value in values]


def has_graph(model: keras.Layer) -> bool:
    """Whether `model` is Functional, or Sequential with a known input shape, and has no `call` of its own."""
    return type(model).call in (Functional.call, keras.Sequential.call) and hasattr(model, "outputs")


def call_behind(tensor: keras.KerasTensor) -> Call:
    """The call that made a symbolic tensor. It belongs to no list, so its inputs have no numbers."""
    node = node_of(tensor)
    return Call(node.operation, (), node)


def data_format(tensor: keras.KerasTensor) -> str | None:
    """That of the last layer before `tensor` that has one, which need not be Keras's present default."""
    call = call_behind(tensor)
    while not hasattr(call.layer, "data_format") and call.symbolic_inputs:
        call = call_behind(call.layer.outputs[0] if has_graph(call.layer) else call.symbolic_inputs[0])
    return getattr(call.layer, "data_format", None)


def keep_whole(model: keras.Model) -> None:
    """Record that Keras computes something else than the calls of `model`. It is never opened again."""
    if _nodes(model):
        _MISREAD.add(model)


def is_misread(model: keras.Layer) -> bool:
    """Whether `keep_whole` has closed `model`."""
    return model in _MISREAD


def is_whole(model: keras.Model) -> bool:
    """Whether `model` is simply called, and not read layer by layer."""
    return not _nodes(model)


def as_input(model: keras.Model, images: Any) -> Any:
    """`images` in the shape that `calls(model)` expect. Keras adds or drops a last axis of 1."""
    if not _nodes(model):
        return images
    expected = model.inputs[0].shape[1:]
    if len(images.shape) == len(expected) + 2 and images.shape[-1] == 1:
        images = images[..., 0]
    elif len(images.shape) == len(expected) and expected[-1] == 1:
        images = images[..., None]
    if not images.shape[1:].is_compatible_with(expected):
        raise ValueError(f"The model takes inputs of shape {expected}, not {tuple(images.shape[1:])}.")
    return images


class _Reader:
    """Collects calls in Keras's running order.

    Keras keeps a `training` argument in force for every later layer of the pass, not only for the layer that
    was given it.
    """

    def __init__(self) -> None:
        self.calls: list[Call] = []
        self._fixed: dict[str, Any] = {}

    def append(self, layer: Any, inputs: tuple[int, ...], node: Any = None) -> int:
        """Add a call of `layer`, or the calls inside it. Returns the number of its result."""
        if node is not None and isinstance(layer, keras.Layer) and "training" in node.arguments.kwargs:
            self._fixed = node.arguments.kwargs
        call = Call(layer, inputs, node, self._mode_of(layer))
        nodes = _nodes(layer) if call.takes_only_inputs else None
        if not nodes or (node and node.input_tensors[0].ndim != layer.inputs[0].ndim):
            self.calls.append(call)
            return len(self.calls)
        (number,) = inputs
        # A Sequential model casts its input to its own dtype, and any model to that of its `Input`.
        dtypes = [layer.input_dtype] if isinstance(layer, keras.Sequential) else []
        for dtype in (*dtypes, layer.inputs[0].dtype):
            if dtype != "float32":
                number = self.append(keras.layers.Identity(dtype=dtype, name=layer.name), (number,))
        numbers = {id(layer.inputs[0]): number}
        for inner in nodes:
            number = self.append(inner.operation, tuple(numbers[id(x)] for x in inner.input_tensors), inner)
            numbers[id(inner.outputs[0])] = number
        return number

    def _mode_of(self, layer: Any) -> bool | None:
        if "training" not in self._fixed:
            return None
        if self._fixed["training"] is not None:
            return bool(self._fixed["training"])
        # After `training=None` each layer takes its own default, which for image augmentation is True.
        parameter = inspect.signature(layer.call).parameters.get("training")
        return parameter is not None and parameter.default is True


def _nodes(model: Any) -> list[Any] | None:
    """The nodes of `model` in running order, if running them one by one is all that it does."""
    kind = type(model)
    if not isinstance(model, keras.Model) or kind.__call__ is not keras.Model.__call__:
        return None
    if (
        kind.call not in (keras.Sequential.call, Functional.call)
        or "call" in vars(model)
        or is_misread(model)
    ):
        return None
    graph = functional_of(model)
    if graph is None or model.activity_regularizer or len(graph.inputs) != 1 or len(graph.outputs) != 1:
        return None
    nodes = nodes_in_order(graph)
    known = {id(graph.inputs[0])}
    for node in nodes:
        if not known.issuperset(map(id, node.input_tensors)) or not _gives_one_plain_tensor(node):
            return None
        if isinstance(node.operation, keras.Model) and len(node.arguments.args) > 1:
            return None  # It was given `training` by position.
        known.add(id(node.outputs[0]))
    return nodes if keras.backend.is_float_dtype(graph.inputs[0].dtype) else None


def _gives_one_plain_tensor(node: Any) -> bool:
    return len(node.outputs) == 1 and not has_mask(node.outputs[0])
