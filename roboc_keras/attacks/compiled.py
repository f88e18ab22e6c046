"""A classifier under attack: compiles functions of it once, and runs them in batches."""

import dataclasses
import threading
import weakref
from collections.abc import Callable, Hashable
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from roboc_keras import adapters, forward
from roboc_keras.attacks import gradients
from roboc_keras.attacks.examples import Rows, map_rows
from roboc_keras.balls import Ball
from roboc_keras.forward import agreement
from roboc_keras.forward.memory import BATCH_SIZE
from roboc_keras.internals.keras import all_layers
from roboc_keras.network import graph
from roboc_keras.per_example import finite_gradient, flat

LogitsOf = Callable[[tf.Tensor], tf.Tensor]


class _Graphs(dict[Hashable, Any]):
    """The traced functions of one classifier, and what is known of them from one attack to the next."""

    def __init__(self) -> None:
        super().__init__()
        self.structure: Hashable = None
        self.matches_keras: bool | None = None
        """None until checked. False for a random classifier that no seed controls."""
        with tf.init_scope():
            self.nonfinite = tf.Variable(0, trainable=False, dtype=tf.int64)

    def renew(self, classifier: keras.Model) -> None:
        self.clear()
        self.structure, self.matches_keras = _structure(classifier), None


# Concrete functions hold a model's variables but not the model, so an entry goes when its model does.
_GRAPHS: weakref.WeakKeyDictionary[keras.Model, _Graphs] = weakref.WeakKeyDictionary()
_TRACING = threading.RLock()


class CompiledClassifier:
    """Runs `classifier` in inference mode and true float32, with live weights, beneath a final softmax."""

    def __init__(self, classifier: keras.Model, batch_size: int = BATCH_SIZE) -> None:
        require_count("batch_size", batch_size)
        self.classifier = classifier
        self.batch_size = batch_size
        with _TRACING:
            if classifier not in _GRAPHS:
                _GRAPHS[classifier] = _Graphs()
            self._graphs = _GRAPHS[classifier]
            self._drop_outdated_graphs()

    @property
    def nonfinite_gradients(self) -> int:
        """How many gradient passes have given NaN or infinite entries, in all attacks on this classifier."""
        return int(self._graphs.nonfinite.numpy())

    def check(self, images: np.ndarray) -> None:
        """Compare the compiled graph with Keras on a few `images`. If they differ, use the model as it is.

        Raises ValueError as `forward.agrees` does. After the first time, this costs two small passes.
        """
        adapters.require_unrounded_scores(self.classifier, images, self.batch_size)
        graphs, probe = self._graphs, agreement.probe_of(self.classifier, images)
        with _TRACING:
            if graphs.matches_keras is False or (graphs.matches_keras and self._reproduces(probe)):
                return
            if graphs.matches_keras:  # A setting of some layer has changed since the graphs were traced.
                graphs.renew(self.classifier)
            forward.agrees(self.classifier, images)
            self._drop_outdated_graphs()
            matches = self._reproduces(probe)
            if not matches:
                graph.keep_whole(self.classifier)
                graphs.renew(self.classifier)
                matches = self._reproduces(probe)
            graphs.matches_keras = matches

    def _reproduces(self, probe: tf.Tensor) -> bool:
        compiled = self._graph(_classify, probe, {}, {})
        return agreement.reproduces(lambda x: compiled(x, {}), self.classifier, probe)

    def _drop_outdated_graphs(self) -> None:
        if self._graphs.structure != _structure(self.classifier):
            self._graphs.renew(self.classifier)

    def logits(self, images: np.ndarray, precision: str = "float32") -> np.ndarray:
        """Float32 `(N, classes)`."""
        return self.map(_classify, np.asarray(images, np.float32), precision=precision)

    def __call__(self, images: Any) -> tf.Tensor:
        """The logits of one batch, as a tensor that a `tf.GradientTape` can differentiate."""
        images = tf.cast(images, tf.float32)
        with forward.true_float32():
            return self.differentiable(images)(images)

    def refuse_probabilities(self, images: np.ndarray) -> None:
        """Raise if the outputs are probabilities, whose vanishing gradients would weaken an attack."""
        noise = np.random.default_rng(0).random((2, *images.shape[1:]))
        outputs = self.logits(np.concatenate([images[:2], noise]))
        if (outputs >= 0).all() and np.allclose(outputs.sum(axis=1), 1, atol=1e-2):
            raise ValueError(
                "The classifier returns probabilities, and the logits beneath them are out of reach. "
                "Remove its final softmax."
            )

    def map(
        self, function: Callable[..., Rows], rows: Rows, *, precision: str = "float32", **settings: Any
    ) -> Rows:
        """Apply `function(logits_of, rows, **settings)` batch by batch, as a graph.

        Numbers, one-dimensional arrays and a ball's epsilon are fed to the graph, so a new value costs no
        trace. Any other setting (text, a bool, a function) selects a graph of its own. So does `precision`,
        the type in which convolutions and dense layers compute.
        """
        fed = {name: _tensor(value) for name, value in settings.items() if _is_fed(value)}
        compiled = self._graph(function, rows, settings, fed, precision)
        return self.in_batches(lambda batch: compiled(batch, fed), rows)

    def differentiable(self, images: np.ndarray) -> LogitsOf:
        """The logits as a function for other libraries: always the same one, so that they trace it once."""
        compiled = self._graph(_classify_for_gradients, images, {}, {})
        counter = self._graphs.nonfinite

        @tf.custom_gradient
        def watched(batch: tf.Tensor) -> tuple[tf.Tensor, LogitsOf]:
            def finite_part(gradient: tf.Tensor) -> tf.Tensor:
                with gradients.counted_in(counter):
                    gradients.note(gradient)
                return finite_gradient(gradient, batch)

            return tf.identity(batch), finite_part

        def logits_of(batch: tf.Tensor) -> tf.Tensor:
            # The zero keeps the gradient from being None where the classifier blocks it.
            return compiled(watched(batch), {}) + 0 * flat(batch)[:, :1]

        is_graph = isinstance(compiled, tf.types.experimental.ConcreteFunction)
        return self._graphs.setdefault(compiled, logits_of) if is_graph else logits_of

    @forward.true_float32()
    def in_batches(self, function: Callable[[Rows], Rows], rows: Rows) -> Rows:
        """Apply a function of tensors to arrays, a batch at a time."""
        count = len(tf.nest.flatten(rows)[0])

        def run(start: int) -> Rows:
            size = min(self.batch_size, count - start)
            padded = start + np.minimum(np.arange(min(_rounded_up(size), self.batch_size)), size - 1)
            result = function(map_rows(lambda values: tf.constant(values[padded]), rows))
            return map_rows(lambda values: values.numpy()[:size], result)

        with adapters.original_errors():
            results = [run(start) for start in range(0, count, self.batch_size)]
        return map_rows(lambda *parts: np.concatenate(parts), *results)

    def _graph(
        self,
        function: Callable[..., Rows],
        rows: Rows,
        settings: dict[str, Any],
        fed: dict[str, tf.Tensor],
        precision: str = "float32",
    ) -> Any:
        layout = repr(map_rows(lambda values: (tuple(values.shape[1:]), values.dtype.name), rows))
        fed_specs = {
            name: tf.TensorSpec([None] * len(value.shape), value.dtype) for name, value in fed.items()
        }
        fixed = [(name, type(value) if name in fed else value) for name, value in settings.items()]
        key = (function, precision, layout, frozenset(fed_specs.items()), frozenset(fixed))

        in_graph = key in self._graphs or adapters.can_run_in_graph(self.classifier)

        def traced(rows: Rows, fed: dict[str, tf.Tensor]) -> Rows:
            balls = {
                name: dataclasses.replace(value, epsilon=fed[name])
                for name, value in settings.items()
                if isinstance(value, Ball)
            }
            with gradients.counted_in(self._graphs.nonfinite):
                logits_of = forward.logits(self.classifier, dtype=precision) if in_graph else self.classifier
                return function(logits_of, rows, **{**settings, **fed, **balls})

        if not in_graph:
            return traced
        if key not in self._graphs:
            with _TRACING:
                if key not in self._graphs:
                    specs = map_rows(
                        lambda values: tf.TensorSpec((None, *values.shape[1:]), values.dtype), rows
                    )
                    self._graphs[key] = tf.function(traced, autograph=False).get_concrete_function(
                        specs, fed_specs
                    )
        return self._graphs[key]


def require_count(name: str, value: Any, least: int = 1) -> None:
    if isinstance(value, bool) or not isinstance(value, int | np.integer) or not least <= value < 2**31 - 1:
        raise ValueError(f"`{name}` must be a whole number from {least} to 2**31 - 2, but is {value!r}.")


def require_precision(precision: Any) -> None:
    if precision not in ("float32", "bfloat16"):
        raise ValueError(f"`precision` must be float32 or bfloat16, but is {precision!r}.")


def _structure(classifier: keras.Model) -> Hashable:
    """What a graph of `classifier` holds fixed: its layers, its variables and `Normalization`'s constants."""
    layers = all_layers(classifier)
    scalers = [layer for layer in layers if isinstance(layer, keras.layers.Normalization) and layer.built]
    return (
        tuple(map(id, [*layers, *classifier.weights])),
        tuple(np.asarray(value).tobytes() for layer in scalers for value in (layer.mean, layer.variance)),
        tuple(map(graph.is_misread, layers)),
    )


def _classify(logits_of: LogitsOf, images: tf.Tensor) -> tf.Tensor:
    return logits_of(images)


def _classify_for_gradients(logits_of: LogitsOf, images: tf.Tensor) -> tf.Tensor:
    """A graph of its own: once a graph is differentiated, each of its runs prepares a backward pass."""
    return logits_of(images)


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
