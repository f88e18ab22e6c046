"""A Keras model on TensorFlow as a classifier."""

import dataclasses
import math
from typing import Any

import keras
import tensorflow as tf

from roboc_keras import provenance
from roboc_keras.adapters import layouts
from roboc_keras.adapters.layouts import Shape
from roboc_keras.adapters.outputs import gives_probabilities, sample_outputs, scores_in
from roboc_keras.binary import TwoClasses
from roboc_keras.forward.agreement import generated_images
from roboc_keras.heads.preprocessing import Preprocess, converted
from roboc_keras.internals.keras import all_layers, functional_of, node_of
from roboc_keras.layers import Tensor
from roboc_keras.network import endings, graph

_PREPROCESS_LAYER = "adapted_pixels"


@tf.autograph.experimental.do_not_convert
def fitted(model: keras.Model, shape: Shape | None, preprocess: Preprocess | None = None) -> keras.Model:
    """As `adapt`, for a Keras model. It may be called while a graph is traced."""
    if not isinstance(model, keras.Layer):
        raise ValueError(f"The classifier must be a Keras model, but is a {type(model).__name__}.")
    record = provenance.of(model)
    if preprocess is None and record and record.input_range != (0, 1):
        preprocess = record.input_range
    shape = layouts.image_shape_of(model) if shape is None else tuple(shape)
    if shape is None:
        if preprocess is None and layouts.input_shape(model) is None:
            return model
        raise ValueError(f"The input of {model.name!r} does not tell the images' shape. Pass `image_shape`.")
    with tf.init_scope():
        classifier = _wrapped(model, shape, preprocess)
    if record and classifier is not model:
        provenance.attach(classifier, dataclasses.replace(record, input_range=(0.0, 1.0)))
    return classifier


def conversion_in(classifier: keras.Model) -> tuple[bool, Any, Any] | None:
    """Whether the outermost `preprocess` of `classifier` reverses the channels, and its scale and offset."""
    for layer in all_layers(classifier):
        if layer.name == _PREPROCESS_LAYER:
            is_reversed = not isinstance(node_of(layer.input).operation, keras.layers.InputLayer)
            return is_reversed, layer.scale, layer.offset
    return None


def _wrapped(model: keras.Model, shape: Shape, preprocess: Preprocess | None) -> keras.Model:
    rearranging = layouts.rearranging(model, shape)
    taken = rearranging.compute_output_shape((None, *shape))[1:] if rearranging else shape
    has_graph = graph.has_graph(model)
    if has_graph:
        source, outputs = _ends(model)
    else:
        source, outputs = None, sample_outputs(model, generated_images(taken)[:2])
    scores = scores_in(outputs)
    is_bare = scores is outputs and not keras.tree.is_nested(source)
    is_lone = None not in scores.shape[1:] and math.prod(scores.shape[1:]) == 1
    is_map = len(scores.shape) > 2 and [size == 1 for size in scores.shape[1:]].count(False) == 1
    if is_bare and not (rearranging or is_lone or is_map or preprocess is not None):
        return model

    if has_graph and not is_bare:  # The same layers without the other outputs, which bounds could not read.
        model = keras.Model(model.inputs[0], scores, name=model.name)
    if has_graph and not rearranging:  # A free size stays free.
        shape = (*model.inputs[0].shape[1:-1], shape[-1])
    x = images = keras.Input(shape, dtype="float32")
    if preprocess is not None:
        x = converted(x, preprocess, _PREPROCESS_LAYER)
    x = scores_in(model(rearranging(x) if rearranging else x))
    if is_lone:
        x = _two_classes(model, taken, x)
    elif is_map:
        x = keras.layers.Reshape((math.prod(x.shape[1:]),), dtype="float32")(x)
    return keras.Model(images, x, name=f"adapted_{model.name}")


def _ends(model: keras.Model) -> tuple[Any, Any]:
    """The symbolic input and output of a model with a graph, in a dictionary where it has one."""
    whole = functional_of(model)
    ends = whole.input, whole.output
    source, outputs = (end[0] if isinstance(end, list | tuple) and len(end) == 1 else end for end in ends)
    return source, outputs


def _two_classes(model: keras.Model, input_shape: Shape, output: Tensor) -> Tensor:
    if graph.has_graph(model) and "softmax" in (endings.final_squash(model) or ""):
        raise ValueError(
            f"The model {model.name!r} takes the softmax of one output, which is the same for every image. "
            "End it in a sigmoid, or give it two outputs."
        )
    return TwoClasses(gives_probabilities(model, input_shape))(output)
