"""A user's model as the start of a run."""

import re
from pathlib import Path
from typing import Any, Literal

import keras
import numpy as np

from roboc_keras import adapters, bounds, heads
from roboc_keras.heads import parts
from roboc_keras.layers import CenterDense
from roboc_keras.recipes.choice import OUR_NETWORKS

_DEEPEST_FOR_BOUNDS = 8
_IMAGENET_RESNETS = ("resnet18", "resnet34", "resnet50", "resnet101", "resnet152")

Projection = Literal["old head", "untrained"]
"""What the Dense layer holds that `with_head` puts under fixed centres."""


def load(model: str | None, preprocess: Any = None) -> keras.Model | None:
    """The user's model if `model` is the path of one, None if it names a network of ours."""
    if model in _IMAGENET_RESNETS:
        raise ValueError(
            f"{model} is the name of an ImageNet network, which is not built in. Give the .keras file of "
            "one from keras.applications, or take a CIFAR network such as resnet32 or resnet56."
        )
    if model is None or re.fullmatch(OUR_NETWORKS, model):
        return None
    if not (model.endswith(".keras") and Path(model).expanduser().is_file()):
        raise ValueError(
            f"The model must be wide_cnn, certified_cnn, strided_cnn, small_cnn, resnet32 (or another depth "
            f"6n + 2) or an existing .keras file, not {model!r}."
        )
    return adapters.adapt(adapters.load_keras(model), preprocess=preprocess)


def suits_bounds(model: keras.Model) -> bool:
    """Intervals widen with every layer, and far more so where BatchNorm was trained without them."""
    weights = [weight.name for weight in model.weights]
    shallow = weights.count("kernel") <= _DEEPEST_FOR_BOUNDS and "moving_mean" not in weights
    return shallow and bounds.obstacle(model) is None


def with_head(model: keras.Model, head: keras.Layer) -> tuple[keras.Model, Projection | None]:
    """`model` if its own head will do for `head`, and otherwise its features under one like `head`.

    The second result is None unless the model was given new fixed centres, and so needs `fit_projection`.
    """
    found = parts.cut(model)
    fits = found is not None and found.head.kernel.shape[-1] == head.units
    if isinstance(head, CenterDense):
        if found is not None and fits and isinstance(found.head, type(head)):
            return model, None
        swapped = heads.with_orthogonal_head(
            model, head.units, scale=head.scale, class_names=head.class_names, kind=type(head)
        )
        return swapped, "old head" if found and has_classes(model, head.units) else "untrained"
    if fits or (found is None and has_classes(model, head.units)):
        return model, None
    body = found.encoder() if found else model
    return keras.Model(body.inputs[0], head(parts.pooled(body.outputs[0])), name=model.name), None


def has_classes(model: keras.Model, classes: int) -> bool:
    return getattr(model, "output_shape", ())[1:] == (classes,)


def fit_projection(
    classifier: keras.Model, features: np.ndarray, labels: np.ndarray, holds: Projection
) -> None:
    """Set the Dense layer that `with_head` put under fixed centres, so that its outputs start near them.

    Otherwise the first steps would wreck the layers beneath to get there. `features` are that layer's inputs.
    A layer that holds the model's old head is only scaled, which changes no prediction.
    """
    projection, centers = classifier.layers[-2], classifier.layers[-1].kernel.numpy()
    weights = np.vstack(projection.get_weights()).astype(np.float64)
    rows = np.c_[features, np.ones(len(features))].astype(np.float64)
    importance = 1 / np.bincount(labels)[labels, None]
    targets = centers.T[labels]
    if holds == "old head":
        outputs = rows @ weights
        best = np.sum(importance * outputs * targets) / max(np.sum(importance * outputs**2), 1e-30)
        weights *= max(best, 1.0)
    else:
        gram = rows.T @ (importance * rows)
        ridge = 0.1 * np.trace(gram) / len(gram) * np.eye(len(gram))
        weights = np.linalg.solve(gram + ridge, rows.T @ (importance * targets))
    projection.set_weights([weights[:-1], weights[-1]])
