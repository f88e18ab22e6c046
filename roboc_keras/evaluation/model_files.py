"""Finding and opening the model that a path names."""

from pathlib import Path

import keras
import numpy as np

from roboc_keras import adapters
from roboc_keras.evaluation.saved_model import SavedClassifier
from roboc_keras.files import digest


def load_classifier(path: str | Path) -> keras.Model:
    """The model in a run folder, a SavedModel, or a file that `adapters.open_model` takes; not yet adapted.

    Of a folder of numbered SavedModels, the newest is taken.
    """
    source = locate(path)
    if source.is_dir():
        return SavedClassifier(source)
    return adapters.open_model(path if source.suffix == ".py" else source)


def locate(path: str | Path) -> Path:
    """The file, or the folder of the one SavedModel, that `path` stands for."""
    path = adapters.file_of(path)
    if not path.exists():
        raise FileNotFoundError(f"There is no model at {path}.")
    if path.is_file() or (path / "saved_model.pb").is_file():
        return path
    if (path / "model.keras").is_file():
        return path / "model.keras"
    versions = [file.parent for file in path.glob("*/saved_model.pb") if file.parent.name.isdecimal()]
    if not versions:
        raise ValueError(f"{path} holds no model.keras, no saved_model.pb and no numbered SavedModel.")
    return max(versions, key=lambda version: int(version.name))


def file_digest(source: Path) -> str:
    """A digest of the model that `locate` found."""
    files = [source] if source.is_file() else [source / "saved_model.pb", *sorted(source.glob("variables/*"))]
    return digest(np.fromfile(file, np.uint8) for file in files)
