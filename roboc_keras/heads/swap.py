"""Give an existing network an orthogonal head."""

import re
import warnings
from collections.abc import Sequence

import keras
import numpy as np
from keras import ops

from roboc_keras.binary import HALVES
from roboc_keras.heads import parts
from roboc_keras.heads.preprocessing import Preprocess, converted
from roboc_keras.internals.keras import all_layers
from roboc_keras.layers import CenterDense, OrthogonalDense
from roboc_keras.network import endings, graph

MAX_DEFAULT_WIDTH = 2048
_APPLICATION = re.compile(
    r"convnext_|densenet\d|efficientnet|inception_|mobilenet|nasnet|resnet(50|101|152)|vgg1[69]|xception",
    re.I,
)


def with_orthogonal_head(
    model: keras.Model,
    classes: int | None = None,
    *,
    class_names: Sequence[str] | None = None,
    preprocess: Preprocess | None = None,
    scale: float = 10.0,
    width: int | None = None,
    kind: type[CenterDense] = OrthogonalDense,
) -> keras.Model:
    """A classifier made of a copy of `model` up to its head, a linear Dense layer and an `OrthogonalDense`.

    The Dense layer lets features that came out of a ReLU reach centres with negative entries. It starts as
    the old head expressed in the new centres, so the logits start equal to the old ones, provided that the
    number of classes stays the same and is at most `width`.

    Args:
        model: Sequential or Functional, with one input and one output. It is left as it is.
        classes: a new number of classes. A backbone with no head needs this or `class_names`.
        class_names: one for each class, in label order. By default, those of the old head.
        preprocess: what `model` expects in place of pixels in [0, 1], as for `adapt`.
        scale: the length of the centres.
        width: the length of the features that enter the new head. By default the old length or the number
            of classes, whichever is larger, up to 2,048.
        kind: another head of fixed centres, such as `MaxMahalanobisDense`.
    """
    found = parts.cut(model)
    if not graph.has_graph(model) or len(model.inputs) != 1 or len(model.outputs) != 1:
        raise ValueError(
            f"{model.name!r} must be Functional, or Sequential with an Input, and have one input and one "
            "output. In a subclassed model, replace the last layer with an OrthogonalDense yourself."
        )
    if classes is None and class_names is not None:
        classes = len(class_names)
    if found is None and (classes is None or endings.final_squash(model)):
        raise ValueError(
            f"{model.name!r} does not end in a Dense layer or 1×1 convolution, with at most a softmax "
            "after it. Pass a model that ends at the features, and the number of `classes`."
        )
    old_head = _affine(found.head) if found else None
    if old_head is not None and classes in (None, old_head.shape[1]):
        classes = old_head.shape[1]
        class_names = parts.class_names(model) if class_names is None else class_names
    else:
        old_head = None
    assert classes is not None
    head = kind(classes, scale, class_names, name=_unused(model, "orthogonal_head"))

    images = inputs = keras.Input(model.inputs[0].shape[1:], name=_unused(model, "images"))
    if preprocess is not None:
        inputs = converted(images, preprocess, _unused(model, "preprocess"))
    elif _APPLICATION.match(model.name):
        warnings.warn(
            f"{model.name!r} will be fed pixels in [0, 1]. Pass its `preprocess_input` as `preprocess`, "
            "or `preprocess=(0, 1)` if it was trained on that range.",
            stacklevel=2,
        )
    # `Function.call` lays the copy's layers out in the new graph, so `get_layer` finds them as before.
    copy = _copy(found.encoder() if found else keras.Model(model.inputs[0], model.outputs[0]))
    features = parts.pooled(keras.Function.call(copy, inputs))
    if width is None:
        width = min(max(features.shape[-1], classes), MAX_DEFAULT_WIDTH)
    projection = keras.layers.Dense(width, dtype="float32", name=_unused(model, "projection"))
    classifier = keras.Model(images, head(projection(features)), name=f"{model.name}_orthogonal")
    if old_head is not None:
        weights = _solve(old_head, head)
        projection.set_weights([weights[:-1], weights[-1]])
    return classifier


def _affine(head: keras.Layer) -> np.ndarray:
    """The head's kernel with its bias as a last row: `(width + 1, classes)`."""
    if head.quantization_mode:
        raise ValueError(f"The head {head.name!r} is quantized. Pass the model as it was before `quantize`.")
    kernel = ops.convert_to_numpy(head.kernel).astype(float)
    kernel = kernel.reshape(kernel.shape[-2:])
    bias = getattr(head, "bias", None)
    matrix = np.vstack([kernel, np.zeros(kernel.shape[1]) if bias is None else ops.convert_to_numpy(bias)])
    return matrix @ HALVES if matrix.shape[1] == 1 else matrix


def _solve(target: np.ndarray, head: CenterDense) -> np.ndarray:
    """The smallest `weights` that bring `weights @ head.kernel` closest to `target`."""
    kernel = ops.convert_to_numpy(head.kernel).astype(float)
    width, classes = kernel.shape
    if isinstance(head, OrthogonalDense) and classes <= width:
        return target @ kernel.T / np.sum(kernel[:, 0] ** 2)
    return target @ np.linalg.pinv(kernel, rcond=1e-5)


def _copy(model: keras.Model) -> keras.Model:
    """`model` with weights of its own, so that fine-tuning the copy does not spoil the original."""
    pairs = []

    def clone(layer: keras.Operation) -> keras.Operation:
        if not getattr(layer, "variables", None):
            return layer
        try:
            twin = type(layer).from_config(layer.get_config())
        except (NotImplementedError, TypeError) as error:
            raise ValueError(
                f"Cannot copy the layer {layer.name!r}. Give {type(layer).__name__} a `get_config` that "
                "returns the arguments of its constructor; saving the model needs that too."
            ) from error
        pairs.append((layer, twin))
        return twin

    copy = keras.models.clone_model(model, clone_function=clone, recursive=True)
    for original, twin in pairs:
        twin.set_weights(original.get_weights())
        for source, layer in zip(all_layers(original), all_layers(twin), strict=True):
            layer.trainable = source.trainable
            if isinstance(layer, keras.layers.Normalization):
                layer.finalize_state()  # It computes with copies of its weights.
    return copy


def _unused(model: keras.Model, name: str) -> str:
    taken = {layer.name for layer in model.layers}
    while name in taken:
        name = f"new_{name}"
    return name
