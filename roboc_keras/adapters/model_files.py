"""The classifier that a path names."""

from pathlib import Path
from typing import Any

import keras

from roboc_keras.adapters.keras_files import load_keras
from roboc_keras.adapters.keras_models import adapt
from roboc_keras.heads.preprocessing import Preprocess

SUFFIXES = (".keras", ".h5", ".hdf5", ".tflite", ".onnx", ".py")


def file_of(text: str | Path) -> Path:
    """The file that `text` names: for `my_file.py:build`, that is `my_file.py`."""
    file, _, name = str(text).rpartition(":")
    return Path(file if file.endswith(".py") and name.isidentifier() else text).expanduser()


def load(
    text: str | Path,
    image_shape: tuple[int, ...] | None = None,
    preprocess: Preprocess | None = None,
    surrogate: Any = None,
) -> keras.Model:
    """The model in a file, as `adapt` gives it."""
    return adapt(load_keras(text), image_shape, preprocess, surrogate)
