"""A smaller network with the same logits, for attacks to run on.

Training under interval bounds switches most units off for good. Bounds over the whole of [0, 1] prove which
ones, and a pass that skips them is several times cheaper.
"""

from typing import Any

import keras
import numpy as np
import tensorflow as tf
from keras import layers

from roboc_keras.bounds.coverage import bounded_steps, obstacle
from roboc_keras.bounds.intervals import Box, Ends, image_of
from roboc_keras.forward import true_float32
from roboc_keras.layers import CenterDense, NamedDense
from roboc_keras.network import graph

_WEIGHTLESS = (layers.Dropout, layers.Flatten, layers.MaxPooling2D)
_LEAST_SAVING = 0.25


def without_dead_units(classifier: keras.Model, image_shape: tuple[int, ...]) -> keras.Model:
    """A copy of `classifier` without the channels that are zero for every image in [0, 1].

    Returns `classifier` itself unless it is a plain chain of convolutions, pooling and dense layers that
    loses a good part of its weights.
    """
    calls = graph.calls(classifier)
    chain = [call.layer for call in calls]
    is_chain = all(call.inputs == (number,) for number, call in enumerate(calls))
    takes_images = is_chain and all(map(_is_plain, chain)) and len(classifier.inputs[0].shape) == 4
    if not takes_images or obstacle(classifier):
        return classifier

    kept, copies, weights = np.ones(image_shape[-1], bool), [], []
    for layer, box in zip(chain, _boxes_after(classifier, calls, image_shape), strict=True):
        if type(layer) in _WEIGHTLESS:
            kept = np.tile(kept, box.upper.shape[-1] // len(kept))
            copies.append(type(layer).from_config(layer.get_config() | {"name": None}))
            continue
        varies = (box.lower.numpy() != 0) | (box.upper.numpy() != 0)
        alive = varies.reshape(-1, varies.shape[-1]).any(axis=0)
        alive |= layer is chain[-1] or not alive.any()
        kernel = np.asarray(layer.kernel)[..., kept, :][..., alive]
        bias = np.zeros(len(alive)) if getattr(layer, "bias", None) is None else np.asarray(layer.bias)
        copies.append(_narrowed(layer, int(alive.sum())))
        weights += [kernel, bias[alive]]
        kept = alive
    if (
        not kept.all()
        or sum(weight.size for weight in weights) > (1 - _LEAST_SAVING) * classifier.count_params()
    ):
        return classifier
    pruned = keras.Sequential([keras.Input(image_shape, dtype="float32"), *copies])
    pruned.dtype_policy = "float32"  # Whatever Keras's global policy is.
    pruned.set_weights(weights)
    return pruned


def _is_plain(layer: Any) -> bool:
    known = type(layer) in (*_WEIGHTLESS, layers.Conv2D, layers.Dense, NamedDense) or isinstance(
        layer, CenterDense
    )
    return (
        known and getattr(layer, "groups", 1) == 1 and getattr(layer, "data_format", "") != "channels_first"
    )


def _boxes_after(classifier: keras.Model, calls: list[graph.Call], image_shape: tuple[int, ...]) -> list[Box]:
    """For each call, a box that holds its output for every image."""
    boxes: list[Box] = [Ends(tf.zeros((2, *image_shape)), tf.ones((2, *image_shape)))]  # A pair is faster.
    by_input = {}
    for step in bounded_steps(classifier):
        with true_float32():
            boxes.append(image_of(step.operation, boxes[-1]))
        by_input[step.call.inputs] = boxes[-1]
    after = boxes[:1]
    for call in calls:  # A call without steps, such as dropout, passes its box on.
        after.append(by_input.get(call.inputs, after[-1]))
    return after[1:]


def _narrowed(layer: Any, width: int) -> keras.Layer:
    shared = {
        "activation": getattr(layer, "activation", None),
        "kernel_initializer": "zeros",
        "dtype": "float32",
    }
    if not isinstance(layer, layers.Conv2D):
        return layers.Dense(width, **shared)
    geometry = {name: getattr(layer, name) for name in ("kernel_size", "strides", "padding", "dilation_rate")}
    return layers.Conv2D(width, data_format="channels_last", **geometry, **shared)
