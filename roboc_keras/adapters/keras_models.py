"""Any Keras image model as a classifier."""

import dataclasses
import math
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from roboc_keras import inputs, provenance
from roboc_keras.adapters import layouts
from roboc_keras.adapters.layouts import Shape
from roboc_keras.adapters.outputs import gives_probabilities, sample_outputs, scores_in
from roboc_keras.binary import TwoClasses
from roboc_keras.forward.agreement import generated_images
from roboc_keras.heads.preprocessing import Preprocess, converted
from roboc_keras.internals.keras import functional_of
from roboc_keras.layers import Tensor
from roboc_keras.network import endings, graph

PREPROCESS_LAYER = "adapted_pixels"


def adapt(
    model: keras.Model,
    image_shape: tuple[int, ...] | None = None,
    preprocess: Preprocess | None = None,
    surrogate: Any = None,
) -> keras.Model:
    """`model` as a classifier, from images `(batch, H, W, C)` in [0, 1] to logits.

    The result shares the weights of `model`, and is `model` itself if that is a classifier already.

    Args:
        model: its input may be `(H, W)`, a flat vector, or channels first. Its output may be one logit or
            one sigmoid, which become two classes, or a dictionary with the scores under a name like "logits".
        image_shape: `(H, W, C)`, where the model's input does not tell it.
        preprocess: what `model` expects in place of pixels in [0, 1]: a range such as `(0, 255)`,
            "imagenet", "caffe", or a function of pixels from 0 to 255 such as `resnet50.preprocess_input`.
    """
    if image_shape is not None and (
        len(image_shape) != 3 or any(size is not None and size < 1 for size in image_shape)
    ):
        raise ValueError(f"`image_shape` must be (height, width, channels), but is {image_shape!r}.")
    if surrogate is not None:
        raise ValueError("The model has gradients of its own. Leave out `surrogate`.")
    return fitted(model, image_shape, preprocess)


def adapted(model: keras.Model, images: Any, labels: Any) -> tuple[keras.Model, np.ndarray, np.ndarray]:
    """The classifier for these images, with the arrays as `inputs.checked` returns them."""
    images, labels = inputs.checked(images, labels)
    classifier = adapt(model, images.shape[1:])
    inputs.require_classes(classifier, images.shape[1:], labels)
    return classifier, images, labels


@tf.autograph.experimental.do_not_convert
def fitted(model: keras.Model, shape: Shape | None, preprocess: Preprocess | None = None) -> keras.Model:
    """As `adapt`, for inputs of any rank. It may be called while a graph is traced."""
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
        x = converted(x, preprocess, PREPROCESS_LAYER)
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
