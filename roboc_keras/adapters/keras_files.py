"""Opening a `.keras` or `.h5` file that may be damaged, or not to be trusted."""

import io
import json
import math
import zipfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

import h5py
import keras
import tensorflow as tf

from roboc_keras import binary, layers, provenance  # noqa: F401  (They register their classes with Keras.)

KERAS_SUFFIXES = (".keras", ".h5", ".hdf5")
MAX_BYTES = 8 * 2**30
"""Of the file's content, unpacked."""
MAX_VALUES = 2**28
"""In one layer's input or output, for one image."""
_MAX_CONFIG_BYTES = 2**26
_SLACK_BYTES = 2**26
_WEIGHTS = "model.weights.h5"


class _Refusal(ValueError):
    """Its message completes "Cannot load the file: "."""


def load_keras(path: str | Path) -> keras.Model:
    """The model in a `.keras` or `.h5` file, not compiled. Raises FileNotFoundError or a one-line ValueError.

    No code from the file runs, and nothing is allocated that its stored weights could not fill.
    """
    path = Path(path).expanduser()
    if not path.exists():
        raise FileNotFoundError(f"There is no model at {path}.")
    if not path.is_file() or path.suffix not in KERAS_SUFFIXES:
        raise ValueError(f"{path} is not a .keras or .h5 file.")
    try:
        budget = _Budget(_inspected(path) if path.suffix == ".keras" else _inspected_h5(path))
        with tf.variable_creator_scope(budget.create):
            model = keras.saving.load_model(path, compile=False, safe_mode=True)
        budget.require(0)  # Keras passes over some errors while it builds a layer.
    except Exception as error:  # Keras lets through whatever a damaged file causes.
        raise ValueError(f"Cannot load {path}: {_reason(error)}") from error
    if not isinstance(model, keras.Model):
        raise ValueError(f"Cannot load {path}: it holds a {type(model).__name__}, not a model.")
    return model


class _Budget:
    """Refuses to make variables that take more than `size` bytes in all."""

    def __init__(self, size: int) -> None:
        self._left = size

    def require(self, size: int) -> None:
        if size > self._left:
            raise _Refusal("it is damaged: it describes far more weights than it holds.")

    def create(self, make: Callable[..., Any], **arguments: Any) -> Any:
        if arguments.get("shape") is not None:
            self._left -= (
                math.prod(arguments["shape"]) * tf.as_dtype(arguments.get("dtype") or "float32").size
            )
            self.require(0)
        return make(**arguments)


def _inspected(path: Path) -> int:
    """Check all sizes that the file states, and its checksums. Returns the bytes its weights may take."""
    with zipfile.ZipFile(path) as archive:
        unpacked = sum(member.file_size for member in archive.infolist())
        if unpacked > min(MAX_BYTES, 100 * path.stat().st_size + _SLACK_BYTES):
            raise _Refusal(
                f"it unpacks to {unpacked:,} bytes, over 100 times its size or over {MAX_BYTES >> 30} GiB."
            )
        if archive.getinfo("config.json").file_size > _MAX_CONFIG_BYTES:
            raise _Refusal(f"its config.json is over the limit of {_MAX_CONFIG_BYTES >> 20} MiB.")
        # Reading verifies the checksums. Keras would ignore a wrong one for the weights.
        config, weights = archive.read("config.json"), archive.read(_WEIGHTS)
    with h5py.File(io.BytesIO(weights)) as store:
        return _room_for(store, len(weights), config)


def _inspected_h5(path: Path) -> int:
    if (size := path.stat().st_size) > MAX_BYTES:
        raise _Refusal(f"it is over the limit of {MAX_BYTES >> 30} GiB.")
    with h5py.File(path) as store:
        if "model_config" not in store.attrs:
            raise _Refusal(
                "it holds weights alone, and no model. Build the model and load them in a function of your "
                "own, and name that as my_file.py:build."
            )
        return _room_for(store, size, store.attrs["model_config"])


def _room_for(store: h5py.File, stored_bytes: int, config: str | bytes) -> int:
    # Some layers take more room than they store, as a quantised one does while it is built.
    size = 8 * stored_bytes + _SLACK_BYTES
    budget = _Budget(size)
    store.visititems(lambda _, item: budget.require(getattr(item, "nbytes", 0)))
    json.loads(config, object_hook=lambda entry: _plausible(entry, budget))
    return size


def _plausible(entry: dict[str, Any], budget: _Budget) -> dict[str, Any]:
    """Check one object of the config for sizes that a layer would allocate outside its variables."""
    for key in ("batch_shape", "batch_input_shape", "input_shape", "shape"):
        if isinstance(shape := entry.get(key), list) and _values(shape[1:]) > MAX_VALUES:
            raise _Refusal(
                f"it has a layer of shape {tuple(shape)}, over the limit of {MAX_VALUES:,} values."
            )
    config, build = entry.get("config"), entry.get("build_config")
    if isinstance(config, dict) and isinstance(build, dict) and isinstance(build.get("input_shape"), list):
        budget.require(_values([config.get("units"), *build["input_shape"][-1:]]))
    return entry


def _values(shape: list[Any]) -> int:
    return math.prod(size for size in shape if isinstance(size, int))


def _reason(error: BaseException) -> str:
    while error.__context__ is not None and not isinstance(error, _Refusal):
        error = error.__context__
    message = str(error).strip() or type(error).__name__
    if isinstance(error, _Refusal | PermissionError):
        return message
    if any(
        sign in message for sign in ("safe_mode", "Could not locate", "Unknown layer", "Unknown activation")
    ):
        return (
            "it needs Python code of its own (a Lambda or a custom layer), which is never run from a file. "
            "If you trust it, load it in a function of your own, and name that as my_file.py:build."
        )
    return "it is damaged, or not a Keras model. " + message.splitlines()[0][:200]
