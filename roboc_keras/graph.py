"""A Sequential, Functional or nested Keras model as a flat list of layer calls."""

from dataclasses import dataclass, replace
from typing import Any

import keras
from keras.src.models.functional import Functional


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
    """The mode that the model's author fixed, as in `base(images, training=False)`."""

    def __call__(self, *tensors: Any, training: bool) -> Any:
        """Call the layer as the model would."""
        args, kwargs = tensors, {}
        if self.node is not None:
            symbols = map(id, self.node.input_tensors)
            args, kwargs = self.node.arguments.fill_in(dict(zip(symbols, tensors, strict=True)))
        if isinstance(self.layer, keras.Layer):
            kwargs = {**kwargs, "training": self.mode(training)}
        return self.layer(*args, **kwargs)

    def mode(self, training: bool) -> bool:
        return training if self.training is None else self.training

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
    flat: list[Call] = []
    _append(Call(model, (0,)), flat)
    return flat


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


def _append(call: Call, flat: list[Call]) -> int:
    """Add `call`, or the calls inside it, to `flat`. Returns the number of its result."""
    nodes = _nodes(call.layer) if call.takes_only_inputs else None
    if not nodes or (call.node and call.node.input_tensors[0].ndim != call.layer.inputs[0].ndim):
        flat.append(call)
        return len(flat)
    model, (number,) = call.layer, call.inputs
    # A Sequential model casts its input to its own dtype, and any model to that of its `Input`.
    dtypes = [model.input_dtype] if isinstance(model, keras.Sequential) else []
    for dtype in (*dtypes, model.inputs[0].dtype):
        if dtype != "float32":
            number = _append(Call(keras.layers.Identity(dtype=dtype, name=model.name), (number,)), flat)
    numbers = {id(model.inputs[0]): number}
    for node in nodes:
        inner = Call(node.operation, tuple(numbers[id(x)] for x in node.input_tensors), node)
        fixed = node.arguments.kwargs.get("training")
        number = _append(replace(inner, training=call.training if fixed is None else fixed), flat)
        numbers[id(node.outputs[0])] = number
    return number


def _nodes(model: Any) -> list[Any] | None:
    """The nodes of `model` in running order, if running them one by one is all that it does."""
    kind = type(model)
    if not isinstance(model, keras.Model) or kind.__call__ is not keras.Model.__call__:
        return None
    if kind.call not in (keras.Sequential.call, Functional.call) or "call" in vars(model):
        return None
    graph = model._functional if isinstance(model, keras.Sequential) else model
    if graph is None or model.activity_regularizer or len(graph.inputs) != 1 or len(graph.outputs) != 1:
        return None
    by_depth = sorted(graph._nodes_by_depth.items(), key=lambda item: -item[0])
    nodes = [node for _, level in by_depth for node in level if not node.is_input]
    known = {id(graph.inputs[0])}
    for node in nodes:
        if not known.issuperset(map(id, node.input_tensors)) or not _gives_one_plain_tensor(node):
            return None
        known.add(id(node.outputs[0]))
    return nodes if keras.backend.is_float_dtype(graph.inputs[0].dtype) else None


def _gives_one_plain_tensor(node: Any) -> bool:
    return len(node.outputs) == 1 and getattr(node.outputs[0], "_keras_mask", None) is None
