"""What runs a model that is not a Keras model on TensorFlow."""

import abc
import importlib
import os
import threading
from collections.abc import Callable, Iterable, Mapping
from types import ModuleType
from typing import Any

import numpy as np

from roboc_keras.adapters import layouts
from roboc_keras.adapters.layouts import Layout, Shape
from roboc_keras.adapters.outputs import scores_in

Backward = Callable[[np.ndarray], np.ndarray]
"""From the gradient of a loss at the scores to its gradient at the inputs."""


class Runtime(abc.ABC):
    """A model as a function from float32 arrays, in its own layout and range, to class scores."""

    kind: str
    """For messages, such as "PyTorch module"."""
    input_shape: Shape | None = None
    """What the model declares that it takes."""
    prefers_channels_first = False
    takes_bytes = False
    """Whether its input is plain uint8, from 0 to 255."""
    has_gradients = False
    may_use_tensorflow = False

    def __init__(self) -> None:
        self.lock = threading.RLock()
        """Held during each call, because few runtimes allow two at once."""

    @abc.abstractmethod
    def run(self, inputs: np.ndarray) -> np.ndarray:
        """The scores. `inputs` may belong to TensorFlow, so the model gets a copy if it could change them."""

    def run_with_backward(self, inputs: np.ndarray) -> tuple[np.ndarray, Backward]:
        """The scores, and their backward pass, which may be called many times. Only if `has_gradients`."""
        raise NotImplementedError

    def prepare(self, inputs: np.ndarray) -> np.ndarray:
        """As `run`, for the first batch of a shape. It also finds out how the model is best called."""
        return self.run(inputs)

    def look_beneath(self, inputs: np.ndarray) -> bool:
        """From now on, return the logits that enter a final softmax or sigmoid. False if they are hidden."""
        return False

    def layouts(self, image_shape: Shape) -> list[Layout]:
        """The layouts in which the model may want such images, likeliest first."""
        if self.input_shape is None:
            return [Layout(image_shape), layouts.flattened(image_shape)]
        return layouts.fitting(self.input_shape, image_shape, self.prefers_channels_first)

    def weights(self) -> Iterable[np.ndarray | bytes]:
        """What tells this model from another, as far as that can be read."""
        return ()


def scores_among(outputs: Any) -> Any:
    """As `scores_in`, for the containers of other libraries too."""
    if hasattr(outputs, "_asdict"):
        outputs = outputs._asdict()
    if isinstance(outputs, Mapping):
        outputs = {name: value for name, value in outputs.items() if hasattr(value, "shape")}
    return scores_in(outputs) if isinstance(outputs, dict | list | tuple) else outputs


def with_prediction_of(probabilities: np.ndarray, logits: np.ndarray) -> np.ndarray:
    """`logits`, moved just enough to give the class that the model's rounded `probabilities` give."""
    logits = np.array(logits, np.float32).reshape(probabilities.shape)
    if logits.size == len(logits):
        positive = probabilities > 0.5
        return np.where(positive, np.maximum(logits, 1e-6), np.minimum(logits, 0))
    rows, winners = logits.reshape(len(logits), -1), probabilities.reshape(len(logits), -1).argmax(axis=1)
    tied = np.flatnonzero(winners != rows.argmax(axis=1))
    # The 1e-30 is for a logit of 0, whose next float is a denormal that TensorFlow would read as 0.
    rows[tied, winners[tied]] = np.nextafter(rows[tied].max(axis=1) + np.float32(1e-30), np.float32(np.inf))
    return rows.reshape(logits.shape)


def in_fixed_batches(run: Callable[[np.ndarray], np.ndarray], inputs: np.ndarray, size: int) -> np.ndarray:
    """For a model that takes exactly `size` examples at a time."""
    padded = np.resize(inputs, (-(-len(inputs) // size), size, *inputs.shape[1:]))
    return np.concatenate([run(batch) for batch in padded])[: len(inputs)]


def as_dtype(values: np.ndarray, dtype: Any) -> np.ndarray:
    """`values` in the type that a model takes. For an integer type they are rounded and clipped."""
    if np.issubdtype(dtype, np.integer):
        values = np.clip(np.rint(values), np.iinfo(dtype).min, np.iinfo(dtype).max)
    return np.ascontiguousarray(values, dtype)


def usable_cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def optional_import(module: str, packages: str) -> ModuleType:
    try:
        return importlib.import_module(module)
    except ImportError as error:
        raise ValueError(f"This model needs {module}. Run `pip install {packages}`.") from error


def first_line(error: BaseException) -> str:
    return f"{type(error).__name__}: {(str(error).strip().splitlines() or [''])[0][:300]}"
