"""How many images fit in one batch."""

import math

import keras

from roboc_keras.internals.keras import all_layers
from roboc_keras.network import graph

BATCH_SIZE = 128
"""The default, where that many images fit."""
_BUDGET = 1.5 * 2**30
"""Bytes for one batch. TensorFlow, the weights and the data take the rest of 4 GiB."""
_HIDDEN_VALUES_PER_PIXEL = 512
"""Assumed of a model whose layers cannot be read. ResNet50 computes about 250 values per input value."""
_IMAGE_COPIES = 40
"""An attack's state and the temporaries of one step."""
_LAYER_COPIES = 10
"""The temporaries of one layer's gradient, or of its interval bound."""


def batch_size(classifier: keras.Model, image_shape: tuple[int, ...], most: int = BATCH_SIZE) -> int:
    """How many images an attack, a certificate or a pass may take at once, to stay within about 1.5 GiB.

    It is `most` if that many fit, and otherwise a power of two. That is at least 2, because without AVX-512
    oneDNN convolves a lone image up to hundreds of times slower than a pair.
    """
    return _fitting(_values_of_pass(classifier, image_shape) + _IMAGE_COPIES * math.prod(image_shape), most)


def training_batch_size(classifier: keras.Model, image_shape: tuple[int, ...], most: int) -> int:
    """As `batch_size`, for a training step. That keeps twice as much of a pass, and little of an attack."""
    return _fitting(2 * _values_of_pass(classifier, image_shape), most)


def _fitting(values_per_image: int, most: int) -> int:
    fitting = max(int(_BUDGET // (4 * values_per_image)), 2)
    return most if most <= fitting else 1 << (fitting.bit_length() - 1)


def _values_of_pass(classifier: keras.Model, image_shape: tuple[int, ...]) -> int:
    """An estimate from above for a gradient pass, which keeps up to two copies of each layer's output."""
    if sizes := _output_sizes(classifier, image_shape):
        return 2 * sum(sizes) + _LAYER_COPIES * max(sizes)
    return 2 * _HIDDEN_VALUES_PER_PIXEL * math.prod(image_shape)


def _output_sizes(classifier: keras.Model, image_shape: tuple[int, ...]) -> list[int] | None:
    """The number of values that each call gives for one image, or None if some cannot be known."""
    calls = graph.calls(classifier)
    if any(isinstance(call.layer, keras.Model) for call in calls):
        return None
    shapes = graph.output_shapes(calls, image_shape)
    if any(None in shape for shape in shapes):
        return None
    sizes = [math.prod(shape) for shape in shapes]
    # Each layer inside a user's own block is taken to be as large as the block's input or output.
    for number, call in enumerate(calls, 1):
        inner = len(all_layers(call.layer)) - 1 if isinstance(call.layer, keras.Layer) else 0
        sizes += [max(sizes[n] for n in (number, *call.inputs))] * inner
    return sizes
