"""How a model wants the pixels of an image arranged."""

import math
from typing import Any

import keras

from roboc_keras.network import graph

Shape = tuple[Any, ...]
"""Without the batch axis. None stands for a free side."""


def input_shape(model: keras.Layer) -> Shape | None:
    """What `model` declares that it takes or, if it is subclassed, what it was built on."""
    if graph.has_graph(model) and len(model.inputs) != 1:
        raise ValueError(
            f"A classifier takes images alone, but {model.name!r} has {len(model.inputs)} inputs."
        )
    shape = getattr(model, "input_shape", None) or (model.get_build_config() or {}).get("input_shape")
    is_shape = isinstance(shape, tuple | list) and all(isinstance(size, int | None) for size in shape)
    return tuple(shape[1:]) if shape and is_shape else None


def image_shape_of(model: keras.Layer) -> Shape | None:
    """The `(H, W, C)` that the input of `model` stands for, or None where the input does not tell."""
    shape = input_shape(model)
    match shape:
        case (first, height, width) if _reads_channels_first(model) or (first in (1, 3) and not _few(width)):
            return (height, width, first)
        case (_, _, _):
            return shape
        case (int(values),) | (int(values), 1):
            sides = {channels: math.isqrt(values // channels) for channels in (1, 3)}
            return next(((n, n, c) for c, n in sides.items() if n * n * c == values), None)
        case (height, width):
            return (height, width, 1)
    return None


def rearranging(model: keras.Layer, image_shape: Shape) -> keras.Layer | None:
    """The layer that puts images of this shape as `model` takes them, or None if they fit as they are."""
    expected = input_shape(model)
    if expected is None:
        return None
    transposed = len(image_shape) == 3 and _fits(expected, (image_shape[2], *image_shape[:2]))
    if _fits(expected, image_shape) and not (transposed and _reads_channels_first(model)):
        return None
    if transposed:
        return keras.layers.Permute((3, 1, 2), dtype="float32")
    if None not in image_shape:
        if _squeezed(expected) in (_squeezed(image_shape), _squeezed((math.prod(image_shape),))):
            return keras.layers.Reshape(expected, dtype="float32")
        if image_shape[-1] == 1 and _fits(expected, image_shape[:-1]):
            return keras.layers.Reshape(image_shape[:-1], dtype="float32")
    if len(expected) == len(image_shape) and not hasattr(model, "input_shape"):
        return None  # A subclassed model may well take other sizes than the one it was built on.
    raise ValueError(f"The classifier takes images of shape {expected}, but these are {image_shape}.")


def _fits(expected: Shape, shape: Shape) -> bool:
    return len(expected) == len(shape) and all(
        None in (want, size) or want == size for want, size in zip(expected, shape, strict=True)
    )


def _squeezed(shape: Shape) -> list[Any]:
    return [size for size in shape if size != 1]


def _few(channels: int | None) -> bool:
    return channels is not None and channels <= 4


def _reads_channels_first(model: keras.Layer) -> bool:
    """Whether the first layer that tells channels from pixels finds them first, in the model's own input."""
    for call in graph.calls(model):
        if call.node and call.output_shape != call.input_shape:
            is_flatten = isinstance(call.layer, keras.layers.Flatten)
            return getattr(call.layer, "data_format", None) == "channels_first" and not is_flatten
        if isinstance(call.layer, keras.layers.Permute):
            break
        if isinstance(call.layer, keras.layers.Conv2D):
            return call.layer.data_format == "channels_first"
    return False
