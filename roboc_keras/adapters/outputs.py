"""Which output of a model holds its scores, and what they are."""

from collections.abc import Callable
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from roboc_keras import heads
from roboc_keras.adapters.layouts import Shape
from roboc_keras.forward import Function
from roboc_keras.forward.agreement import generated_images
from roboc_keras.internals.keras import node_of
from roboc_keras.layers import Tensor
from roboc_keras.network import endings, graph
from roboc_keras.state import restored

_USUAL_NAMES = ("logits", "logit", "scores", "probabilities", "probs", "predictions", "output")


def scores_in(outputs: Any) -> Tensor:
    """The class scores in a tensor, a list or a dictionary: the only output, or the one with a usual name."""
    if len(tensors := keras.tree.flatten(outputs)) == 1:
        return tensors[0]
    named = dict(outputs) if hasattr(outputs, "keys") else {_name(x, i): x for i, x in enumerate(tensors)}
    for usual in _USUAL_NAMES:
        for name, value in named.items():
            if str(name).lower() == usual:
                return scores_in(value)
    rows = [x for x in tensors if len(x.shape) == 2 and keras.backend.is_float_dtype(x.dtype)]
    if len(rows) == 1:
        return rows[0]
    raise ValueError(
        f"The model has several outputs ({', '.join(map(str, named))}), and any could be the class scores. "
        'Name that one "logits", or pass a model that has it alone.'
    )


def sample_outputs(model: keras.Layer, images: np.ndarray, run: Function | None = None) -> Any:
    """What `model`, or a compiled `run` of it, gives for `images`. The model is left as it was."""
    with tf.init_scope(), restored(model.non_trainable_variables):
        batch = tf.constant(images, tf.float32)
        return run(batch) if run else model(batch, training=False)


def gives_probabilities(model: keras.Layer, input_shape: Shape, scores_of: Function | None = None) -> bool:
    """Whether the scores of `model` are probabilities, and not logits.

    `scores_of` is a way to run `model` that looks beneath a final softmax.
    """
    has_head = graph.has_graph(model) and heads.parts.cut(model)
    squash = endings.final_squash(model) if has_head else None
    if has_head and not (squash == "softmax" and scores_of):
        return squash in ("sigmoid", "softmax")

    def run(images: np.ndarray) -> np.ndarray:
        return np.asarray(tf.cast(scores_in(sample_outputs(model, images, scores_of)), tf.float32))

    return are_probabilities(run, input_shape, sum_to_one=bool(squash))


def are_probabilities(
    run: Callable[[np.ndarray], np.ndarray], input_shape: Shape, sum_to_one: bool = False
) -> bool:
    """Whether `run` stays in [0, 1] even on inputs far beyond any image, where logits would leave it."""
    noise = generated_images(input_shape)
    for pair in (noise[:2], -noise[2:], 300 * noise[2:], -300 * noise[:2]):
        scores = run(pair)
        if (scores < 0).any() or (scores > 1).any() or (sum_to_one and abs(scores.sum() - 2) > 0.1):
            return False
    # All-zero outputs are the logits of an untrained last layer, not probabilities.
    return bool(np.any(run(noise[:2])))


def _name(tensor: Tensor, index: int) -> str:
    """The name of the layer that made a symbolic tensor."""
    node = node_of(tensor)
    return node.operation.name if node else f"output {index}"
