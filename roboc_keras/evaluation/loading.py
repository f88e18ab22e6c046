"""Opening a classifier from a file that may not be trusted."""

from pathlib import Path

import keras
import numpy as np

from roboc_keras.adapters import load_keras
from roboc_keras.evaluation.saved_model import SavedClassifier
from roboc_keras.files import digest


def load_classifier(path: str | Path) -> keras.Model:
    """A `.keras` file, a run folder, or a SavedModel (one version, or the newest in a folder of them)."""
    path = locate(path)
    return SavedClassifier(path) if path.is_dir() else load_keras(path)


def locate(path: str | Path) -> Path:
    """The `.keras` file, or the folder of the one SavedModel, that `path` stands for."""
    path = Path(path).expanduser()
    if not path.exists():
        raise FileNotFoundError(f"There is no model at {path}.")
    if path.is_file() and path.suffix != ".keras":
        raise ValueError(
            f"{path} is neither a .keras file nor a SavedModel's folder. Nothing else loads safely."
        )
    if path.is_file() or (path / "saved_model.pb").is_file():
        return path
    if (path / "model.keras").is_file():
        return path / "model.keras"
    versions = [file.parent for file in path.glob("*/saved_model.pb") if file.parent.name.isdecimal()]
    if not versions:
        raise ValueError(f"{path} holds no model.keras, no saved_model.pb and no numbered SavedModel.")
    return max(versions, key=lambda version: int(version.name))


def fingerprint(source: Path) -> str:
    """A digest of the model that `locate` found."""
    files = [source] if source.is_file() else [source / "saved_model.pb", *sorted(source.glob("variables/*"))]
    return digest(*(np.fromfile(file, np.uint8) for file in files))
