"""Opening a classifier from a file that may not be trusted."""

from pathlib import Path

import keras
import numpy as np

import roboc_keras.provenance  # noqa: F401  (It registers its models with Keras.)
from roboc_keras import heads
from roboc_keras.evaluation.journal import digest
from roboc_keras.evaluation.saved_model import SavedClassifier


def load_classifier(path: str | Path) -> keras.Model:
    """A `.keras` file, a run folder, or a SavedModel (one version, or the newest in a folder of them)."""
    path = locate(path)
    if path.is_dir():
        return SavedClassifier(path)
    try:
        return keras.saving.load_model(path, compile=False, safe_mode=True)
    except Exception as error:  # Keras lets through whatever a damaged file causes.
        raise ValueError(f"Cannot load {path}: {_reason(error)}") from error


def class_names(classifier: keras.Model) -> tuple[str, ...] | None:
    if isinstance(classifier, SavedClassifier):
        return classifier.names()
    return heads.class_names(classifier)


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


def _reason(error: BaseException) -> str:
    while error.__context__ is not None:
        error = error.__context__
    message = str(error) or type(error).__name__
    if "safe_mode" in message or "Could not locate" in message:
        return (
            "it needs Python code of its own (a Lambda or a custom layer), which is never run from a file. "
            "If you trust it, load it yourself and call roboc_keras.evaluate, or export it as a SavedModel."
        )
    return "it is damaged, or not a Keras model. " + message.splitlines()[0][:200]
