"""Whatever a user brings, as a classifier."""

import dataclasses
import functools
import sys
from pathlib import Path
from typing import Any

import keras
import numpy as np

from roboc_keras import inputs, provenance
from roboc_keras.adapters import layouts, python_files
from roboc_keras.adapters.bridge import HAS_OWN_GRADIENTS, Bridge
from roboc_keras.adapters.functions import ArrayFunction
from roboc_keras.adapters.keras_files import KERAS_SUFFIXES, load_keras
from roboc_keras.adapters.keras_models import fitted
from roboc_keras.adapters.onnx_files import OnnxFile
from roboc_keras.adapters.runtime import Runtime, first_line
from roboc_keras.adapters.tflite_files import TFLiteFile
from roboc_keras.heads.preprocessing import Preprocess

_RUNTIMES: dict[str, Any] = {".tflite": TFLiteFile, ".onnx": OnnxFile}
SUFFIXES = (*KERAS_SUFFIXES, *_RUNTIMES, ".py")
_WHAT_WE_TAKE = (
    "A model is a .keras, .h5, .tflite or .onnx file, `my_file.py:build` for code of your own that "
    "returns one, a Keras model, a PyTorch module, or a JAX or NumPy function from arrays to scores."
)


def adapt(
    model: Any,
    image_shape: tuple[int, ...] | None = None,
    preprocess: Preprocess | None = None,
    surrogate: Any = None,
) -> keras.Model:
    """`model` as a classifier: a Keras model from inputs in [0, 1] to logits.

    The result shares the weights of `model`, and is `model` itself if that is a classifier already.

    Args:
        model: a Keras model, a PyTorch module, a function from arrays to scores, or a path that `open_model`
            takes. Its input may be `(H, W)`, a flat vector, or channels first. Its output may be one logit or
            one sigmoid, which become two classes, or a dictionary with the scores under a name like "logits".
        image_shape: that of one example, such as `(H, W, C)`, where the model's input does not tell it.
        preprocess: what `model` expects in place of pixels in [0, 1]: a range such as `(0, 255)`,
            "imagenet", "caffe", "mean=0.5,std=0.25" (or with a value for each channel), or a function of
            pixels from 0 to 255 such as `resnet50.preprocess_input`.
        surrogate: for a model without gradients, a similar one whose gradients attacks follow. It gets the
            same `preprocess`, unless it was adapted with its own.
    """
    shape = None if image_shape is None else _checked_shape(image_shape)
    model = _as_keras_model(model)
    if isinstance(model, Bridge):
        surrogate = None if surrogate is None else _as_keras_model(surrogate)
        return model.adapted(shape or model.likely_image_shape, preprocess, surrogate)
    if surrogate is not None:
        raise ValueError(HAS_OWN_GRADIENTS)
    return fitted(model, shape, preprocess)


def adapted(model: Any, images: Any, labels: Any) -> tuple[keras.Model, np.ndarray, np.ndarray]:
    """The classifier for these images, with the arrays as `inputs.checked` returns them."""
    images, labels = inputs.checked(images, labels)
    classifier = adapt(model, images.shape[1:])
    inputs.require_classes(classifier, images.shape[1:], labels)
    return classifier, images, labels


def open_model(text: str | Path) -> keras.Model:
    """The model in a `.keras`, `.h5`, `.tflite` or `.onnx` file, or from `my_file.py:build`, not yet adapted.

    Only that last form runs code from the file. Raises FileNotFoundError, or a ValueError of one line.
    """
    path = file_of(text)
    suffix = path.suffix.lower()
    if suffix not in SUFFIXES:
        raise ValueError(f"Cannot load {path}. {_WHAT_WE_TAKE}")
    if not path.is_file():
        raise FileNotFoundError(f"There is no model at {path}.")
    if suffix in KERAS_SUFFIXES:
        return _as_keras_model(load_keras(path))
    if suffix in _RUNTIMES:
        try:
            return Bridge(_RUNTIMES[suffix](path))
        except Exception as error:  # Each runtime has exceptions of its own.
            raise ValueError(
                f"Cannot load {path}: {first_line(error).removeprefix('ValueError: ')}"
            ) from error
    if path == Path(text).expanduser():
        raise ValueError(f"Name the function that returns the model, as in {text}:build.")
    return _as_keras_model(python_files.build(path, str(text).rpartition(":")[2]))


def file_of(text: str | Path) -> Path:
    """The file that `text` names: for `my_file.py:build`, that is `my_file.py`."""
    file, _, name = str(text).rpartition(":")
    return Path(file if file.endswith(".py") and name.isidentifier() else text).expanduser()


def _as_keras_model(model: Any) -> keras.Model:
    """`model` itself if it runs on TensorFlow, or else a bridge to it."""
    if isinstance(model, str | Path):
        return open_model(model)
    if isinstance(model, Bridge) or (
        isinstance(model, keras.Layer) and keras.backend.backend() == "tensorflow"
    ):
        return model
    runtime = _runtime_of(model)
    if not isinstance(model, keras.Layer):
        return Bridge(runtime)
    runtime.kind = f"Keras model on {keras.backend.backend()}"
    runtime.input_shape = layouts.input_shape(model)
    runtime.prefers_channels_first = layouts.reads_channels_first(model)
    record = provenance.of(model)
    bridge = Bridge(runtime, preprocess=record.input_range if record else None)
    if record:
        provenance.attach(bridge, dataclasses.replace(record, input_range=(0.0, 1.0)))
    return bridge


def _runtime_of(model: Any) -> Runtime:
    torch = sys.modules.get("torch")  # Nothing is a PyTorch module unless PyTorch has been imported.
    if torch is not None and isinstance(model, torch.nn.Module):
        from roboc_keras.adapters.pytorch import TorchModule

        return TorchModule(model)
    if isinstance(model, keras.Layer):
        return ArrayFunction(functools.partial(model, training=False))
    if callable(model) and not isinstance(model, type):
        return ArrayFunction(model)
    raise ValueError(f"Cannot use a {type(model).__name__} as a model. {_WHAT_WE_TAKE}")


def _checked_shape(shape: Any) -> layouts.Shape:
    sizes = tuple(shape) if np.iterable(shape) else ()
    if not sizes or not all(
        size is None or (isinstance(size, int | np.integer) and size > 0) for size in sizes
    ):
        raise ValueError(f"`image_shape` must be like (height, width, channels), but is {shape!r}.")
    return tuple(size and int(size) for size in sizes)
