"""Telling a Keras model from one that only stands behind a Keras model."""

from typing import Any

import keras

from roboc_keras.adapters.bridge import Bridge
from roboc_keras.internals.keras import all_layers


def require_keras(model: Any, purpose: str) -> None:
    """Raise ValueError unless Keras computes all of `model`. `purpose`, such as "Export", names the need."""
    if not isinstance(model, keras.Layer):
        raise ValueError(f"{purpose} needs a Keras model, but got a {type(model).__name__}.")
    for layer in all_layers(model):
        if isinstance(layer, Bridge):
            raise ValueError(
                f"{purpose} needs a Keras model. A {layer.kind} can be attacked and evaluated only."
            )
