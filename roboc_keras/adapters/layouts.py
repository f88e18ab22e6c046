"""How a model wants the pixels of an image arranged."""

import math
from typing import Any, NamedTuple

import keras
import tensorflow as tf

from roboc_keras.network import graph

Shape = tuple[Any, ...]
"""Without the batch axis. None stands for a free side."""


class Layout(NamedTuple):
    """Move the channels to the front or not, and then take this shape."""

    shape: Shape
    channels_first: bool = False

    def arrange(self, images: tf.Tensor) -> tf.Tensor:
        last = len(images.shape) - 1
        moved = tf.transpose(images, (0, last, *range(1, last))) if self.channels_first else images
        return tf.reshape(moved, (-1, *self.shape))


def channels_first(image_shape: Shape) -> Layout:
    return Layout((image_shape[-1], *image_shape[:-1]), channels_first=True)


def flattened(image_shape: Shape) -> Layout:
    return Layout((math.prod(image_shape),))


def looks_channels_first(shape: Shape) -> bool:
    """Whether `shape` is likelier to be `(C, H, W)` than `(H, W, C)`."""
    return len(shape) == 3 and shape[0] in (1, 3) and (shape[2] is None or shape[2] > 4)


def fitting(expected: Shape, image_shape: Shape, prefer_channels_first: bool) -> list[Layout]:
    """The layouts of such images that give the `expected` shape, likeliest first. ValueError if none does."""
    options = [Layout(image_shape), channels_first(image_shape)][:: -1 if prefer_channels_first else 1]
    if None not in image_shape:
        if _squeezed(expected) in (_squeezed(image_shape), _squeezed(flattened(image_shape).shape)):
            options.append(Layout(expected))
        if image_shape[-1] == 1:
            options.append(Layout(image_shape[:-1]))
    if found := [layout for layout in options if _fits(expected, layout.shape)]:
        return found
    raise _mismatch(expected, image_shape)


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
        case (first, height, width) if reads_channels_first(model) or looks_channels_first(shape):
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
    try:
        layout = fitting(expected, image_shape, len(image_shape) == 3 and reads_channels_first(model))[0]
    except ValueError:
        if len(expected) == len(image_shape) and not hasattr(model, "input_shape"):
            return None  # A subclassed model may well take other sizes than the one it was built on.
        raise
    if not layout.channels_first:
        return None if layout.shape == image_shape else keras.layers.Reshape(layout.shape, dtype="float32")
    if len(image_shape) == 3:
        return keras.layers.Permute((3, 1, 2), dtype="float32")
    if _squeezed(layout.shape) == _squeezed(image_shape):
        return keras.layers.Reshape(layout.shape, dtype="float32")
    raise _mismatch(expected, image_shape)  # Keras's signals have channels last, so these are another size.


def _mismatch(expected: Shape, image_shape: Shape) -> ValueError:
    return ValueError(f"The classifier takes images of shape {expected}, but these are {image_shape}.")


def _fits(expected: Shape, shape: Shape) -> bool:
    return len(expected) == len(shape) and all(
        None in (want, size) or want == size for want, size in zip(expected, shape, strict=True)
    )


def _squeezed(shape: Shape) -> list[Any]:
    return [size for size in shape if size != 1]


def reads_channels_first(model: keras.Layer) -> bool:
    """Whether `model` takes `(C, H, W)`, judged by its first layer that convolves or changes the shape."""
    for call in graph.calls(model):
        if call.node and call.output_shape != call.input_shape:
            is_flatten = isinstance(call.layer, keras.layers.Flatten)
            return getattr(call.layer, "data_format", None) == "channels_first" and not is_flatten
        if isinstance(call.layer, keras.layers.Permute):
            break
        if isinstance(call.layer, keras.layers.Conv2D):
            return call.layer.data_format == "channels_first"
    return False
