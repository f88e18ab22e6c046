"""A classifier under attack: compiles functions of it once, and runs them in batches."""

import dataclasses
import threading
import weakref
from collections.abc import Callable, Hashable
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from roboc_keras import forward
from roboc_keras.balls import Ball

BATCH_SIZE = 128

Rows = dict[str, Any]
"""Named arrays or tensors, each with one row per example."""
LogitsOf = Callable[[tf.Tensor], tf.Tensor]

# Concrete functions hold a model's variables but not the model, so an entry goes when its model does.
_GRAPHS: weakref.WeakKeyDictionary[keras.Model, dict[Hashable, Any]] = weakref.WeakKeyDictionary()
_TRACING = threading.RLock()


class Victim:
    """Runs `classifier` in inference mode, with its live weights and beneath any final softmax."""

    def __init__(self, classifier: keras.Model, batch_size: int = BATCH_SIZE) -> None:
        require_count("batch_size", batch_size)
        self.classifier = classifier
        self.batch_size = batch_size
        self._graphs = _GRAPHS.setdefault(classifier, {})
        # A Sequential can gain or lose layers after it has been attacked.
        self._parts = tuple(map(id, [*getattr(classifier, "layers", ()), *classifier.weights]))

    def logits(self, images: np.ndarray) -> np.ndarray:
        """Float32 `(N, classes)`."""
        return self.map(_classify, {"images": np.asarray(images, np.float32)})["logits"]

    def refuse_probabilities(self, images: np.ndarray) -> None:
        """Raise if the outputs are probabilities, whose flat gradients would flatter the classifier."""
        noise = np.random.default_rng(0).random((2, *images.shape[1:]))
        outputs = self.logits(np.concatenate([images[:2], noise]))
        if (outputs >= 0).all() and np.allclose(outputs.sum(axis=1), 1, atol=1e-2):
            raise ValueError(
                "The classifier returns probabilities, and the logits beneath them are out of reach. "
                "Remove its final softmax."
            )

    def map(self, function: Callable[..., Rows], rows: Rows, **settings: Any) -> Rows:
        """Apply `function(logits_of, rows, **settings)` batch by batch, as a graph.

        Numbers, one-dimensional arrays and a ball's epsilon are fed to the graph, so a new value costs no
        trace. Any other setting (text, a bool, a function) selects a graph of its own.
        """
        fed = {name: _tensor(value) for name, value in settings.items() if _is_fed(value)}
        graph = self._graph(function, rows, settings, fed)
        return self.in_batches(lambda batch: graph(batch, fed), rows)

    def differentiable(self, images: np.ndarray) -> LogitsOf:
        """The logits as a function for other libraries: always the same one, so that they trace it once."""
        graph = self._graph(_classify, {"images": images}, {}, {})

        def logits_of(batch: tf.Tensor) -> tf.Tensor:
            # The zero keeps the gradient from being None where the classifier blocks it.
            return graph({"images": batch}, {})["logits"] + 0 * batch[:, :1, 0, 0]

        return self._graphs.setdefault(graph, logits_of)

    def in_batches(self, function: Callable[[Rows], Rows], rows: Rows) -> Rows:
        """Apply a function of tensors to arrays, a batch at a time."""
        count = len(next(iter(rows.values())))
        results = []
        for start in range(0, count, self.batch_size):
            size = min(self.batch_size, count - start)
            padded = np.minimum(np.arange(min(_rounded_up(size), self.batch_size)), size - 1)
            batch = {name: tf.constant(values[start + padded]) for name, values in rows.items()}
            results.append({name: values.numpy()[:size] for name, values in function(batch).items()})
        return {name: np.concatenate([result[name] for result in results]) for name in results[0]}

    def _graph(self, function: Callable[..., Rows], rows: Rows, settings: Rows, fed: Rows) -> Any:
        row_specs = {name: tf.TensorSpec((None, *row.shape[1:]), row.dtype) for name, row in rows.items()}
        fed_specs = {
            name: tf.TensorSpec([None] * len(value.shape), value.dtype) for name, value in fed.items()
        }
        fixed = [(name, type(value) if name in fed else value) for name, value in settings.items()]
        key = (function, self._parts, *map(frozenset, (row_specs.items(), fed_specs.items(), fixed)))

        def traced(rows: Rows, fed: Rows) -> Rows:
            balls = {
                name: dataclasses.replace(value, epsilon=fed[name])
                for name, value in settings.items()
                if isinstance(value, Ball)
            }
            return function(forward.logits(self.classifier), rows, **{**settings, **fed, **balls})

        if key not in self._graphs:
            with _TRACING:
                if key not in self._graphs:
                    compiled = tf.function(traced, autograph=False)
                    self._graphs[key] = compiled.get_concrete_function(row_specs, fed_specs)
        return self._graphs[key]


def require_count(name: str, value: Any, least: int = 1) -> None:
    if isinstance(value, bool) or not isinstance(value, int | np.integer) or not least <= value < 2**31 - 1:
        raise ValueError(f"`{name}` must be a whole number from {least} to 2**31 - 2, but is {value!r}.")


def _classify(logits_of: LogitsOf, rows: Rows) -> Rows:
    return {"logits": logits_of(rows["images"])}


def _is_fed(value: Any) -> bool:
    return isinstance(value, Ball | int | float | np.number | np.ndarray) and not isinstance(value, bool)


def _tensor(value: Any) -> tf.Tensor:
    array = np.asarray(float(value.epsilon) if isinstance(value, Ball) else value)
    return tf.constant(array.astype(np.float32 if array.dtype.kind == "f" else np.int32))


def _rounded_up(size: int) -> int:
    """The next of four sizes per doubling: oneDNN builds and keeps new kernels for every batch size.

    It is never 1, because without AVX-512 oneDNN convolves a lone image tens of times slower than a pair.
    """
    grain = 1 << max(size.bit_length() - 3, 0)
    return max(-(-size // grain) * grain, 2)
