"""A model of another framework, a converted file or a function as a classifier."""

import dataclasses
import functools
from collections.abc import Iterable
from typing import Any, NamedTuple

import keras
import numpy as np
import tensorflow as tf

from roboc_keras import forward, inputs, provenance
from roboc_keras.adapters import callbacks
from roboc_keras.adapters.keras_models import conversion_in, fitted
from roboc_keras.adapters.layouts import Layout, Shape, image_shape_of
from roboc_keras.adapters.outputs import are_probabilities
from roboc_keras.adapters.runtime import Runtime, first_line
from roboc_keras.binary import HALVES
from roboc_keras.forward.agreement import generated_images
from roboc_keras.heads.preprocessing import Preprocess, conversion
from roboc_keras.internals.keras import all_layers


class _Fit(NamedTuple):
    """How a runtime takes images of one shape, and what it returns."""

    layout: Layout
    outputs: int
    squash: str | None = None
    """Either "softmax" or "sigmoid", if the scores are probabilities whose logits are out of reach."""
    dtype: Any = np.float32

    @property
    def floor(self) -> float:
        """A smaller probability counts as rounded to 0."""
        return 1e-300 if self.dtype == np.float64 else 1e-36


@dataclasses.dataclass
class _Parts:
    """A bridge's state. As attributes of the bridge, Keras would count the surrogate's weights as its own."""

    runtime: Runtime
    preprocess: Preprocess | None
    surrogate: keras.Model | None
    fit: _Fit | None = None
    fitted_surrogate: keras.Model | None = None
    by_shape: dict[Shape, Bridge] = dataclasses.field(default_factory=dict)


class Bridge(keras.Model):
    """Converts images for `runtime`, calls it, and returns logits, in TensorFlow tensors on any backend.

    Its gradients are those of the runtime, or else of `surrogate`, a Keras model or another bridge.
    Without `image_shape`, it fits itself to the images that it is given.
    """

    def __init__(
        self,
        runtime: Runtime,
        image_shape: Shape | None = None,
        preprocess: Preprocess | None = None,
        surrogate: keras.Model | None = None,
    ) -> None:
        super().__init__(dtype="float32", name=runtime.kind.lower().replace(" ", "_"))
        self._parts = parts = _Parts(runtime, preprocess, surrogate)
        self.built, self.supports_jit = True, False
        if image_shape is None:
            if runtime.input_shape is not None:
                self.input_shape = (None, *runtime.input_shape)
            return
        with tf.init_scope(), runtime.lock:
            parts.fit = self._find_fit(image_shape)
            self.input_shape, self.output_shape = (None, *image_shape), (None, max(parts.fit.outputs, 2))
            if surrogate is not None:
                parts.fitted_surrogate = self._fit_surrogate(surrogate, image_shape)

    @property
    def kind(self) -> str:
        """What the model is, such as "PyTorch module"."""
        return self._parts.runtime.kind

    @property
    def preprocess(self) -> Preprocess | None:
        parts = self._parts
        return (0, 255) if parts.preprocess is None and parts.runtime.takes_bytes else parts.preprocess

    @property
    def likely_image_shape(self) -> Shape | None:
        """The shape that it was fitted to, or else the one that the model's declared input stands for."""
        return self.input_shape[1:] if self._parts.fit else image_shape_of(self)

    def adapted(
        self, shape: Shape | None, preprocess: Preprocess | None = None, surrogate: keras.Model | None = None
    ) -> Bridge:
        """A bridge to the same model for images of this shape. Other arguments replace this one's."""
        parts, is_same = self._parts, preprocess is None and surrogate is None
        shape = None if shape is None or None in shape else tuple(shape)
        if is_same and (shape is None or (parts.fit and shape == self.input_shape[1:])):
            return self
        if is_same and shape in parts.by_shape:
            return parts.by_shape[shape]
        preprocess = parts.preprocess if preprocess is None else preprocess
        bridge = Bridge(parts.runtime, shape, preprocess, parts.surrogate if surrogate is None else surrogate)
        if record := provenance.of(self):
            provenance.attach(bridge, record)
        if is_same and shape:
            parts.by_shape[shape] = bridge
        return bridge

    def __call__(self, images: Any, training: bool | None = None) -> Any:
        # Keras would convert the images to tensors of its own backend.
        return super().__call__(images) if isinstance(images, keras.KerasTensor) else self.call(images)

    @tf.autograph.experimental.do_not_convert
    def call(self, images: Any) -> tf.Tensor:
        images = tf.cast(images, tf.float32)
        bridge = self.adapted(tuple(images.shape[1:]))
        logits, parts = bridge._logits(images), bridge._parts
        if parts.runtime.has_gradients:
            return logits
        gradient = functools.partial(_gradient_of, parts.fitted_surrogate, images)
        return callbacks.with_gradient(logits, images, gradient)

    def compute_output_shape(self, input_shape: Shape) -> Shape:
        return (input_shape[0], self.adapted(input_shape[1:]).output_shape[1])

    def get_config(self) -> dict[str, Any]:
        raise ValueError(f"Keras cannot save a {self.kind}. Keep the model in its own format.")

    def _converted(self, images: tf.Tensor) -> tf.Tensor:
        if self.preprocess is None:
            return images
        reverse, scale, offset = conversion(self.preprocess, images.shape[-1])
        return (images[..., ::-1] if reverse else images) * np.float32(scale) + np.float32(offset)

    def _scores(self, images: tf.Tensor) -> tuple[tf.Tensor, _Fit]:
        runtime, fit = self._parts.runtime, self._parts.fit
        assert fit is not None
        arranged = fit.layout.arrange(self._converted(images))
        return callbacks.scores_of(runtime, arranged, fit.outputs, fit.dtype), fit

    def _logits(self, images: tf.Tensor) -> tf.Tensor:
        scores, fit = self._scores(images)
        if fit.squash:
            logarithm = tf.math.log(tf.maximum(scores, fit.floor))
            rest = tf.maximum(1 - scores, float(np.finfo(fit.dtype).eps) / 4)
            scores = logarithm if fit.squash == "softmax" else logarithm - tf.math.log(rest)
        logits = tf.cast(scores, tf.float32)
        return logits * HALVES if fit.outputs == 1 else logits

    def _find_fit(self, image_shape: Shape) -> _Fit:
        """Try each layout until the runtime gives scores, then find out whether those are probabilities."""
        runtime, images = self._parts.runtime, generated_images(image_shape)
        converted, failures = self._converted(tf.constant(images)), []
        for layout in dict.fromkeys(runtime.layouts(image_shape)):
            batch = layout.arrange(converted).numpy()
            try:
                scores = _checked_scores(runtime.prepare(batch), len(batch))
                break
            except Exception as error:  # A model may raise anything on an input that does not suit it.
                failures.append((batch.shape, error))
        else:
            shape, cause = failures[0]
            raise ValueError(
                f"The {self.kind} gives no class scores for a float32 batch of shape {shape}. "
                + first_line(cause)
            ) from cause
        fit = _Fit(layout, scores.shape[1])

        def run(images: np.ndarray) -> np.ndarray:
            try:
                return runtime.run(layout.arrange(self._converted(tf.constant(images))).numpy())
            except Exception:  # It refuses inputs outside its range.
                return scores

        sums_to_one = (
            fit.outputs > 1 and (scores >= 0).all() and np.allclose(scores.sum(axis=1), 1, atol=0.02)
        )
        if not (sums_to_one or are_probabilities(run, image_shape)) or runtime.look_beneath(batch):
            return fit
        dtype = np.float64 if scores.dtype == np.float64 else np.float32
        return fit._replace(squash="softmax" if sums_to_one else "sigmoid", dtype=dtype)

    def _fit_surrogate(self, surrogate: keras.Model, shape: Shape) -> keras.Model:
        if self._parts.runtime.has_gradients:
            raise ValueError(HAS_OWN_GRADIENTS)
        # A surrogate without a known input range gets the model's `preprocess`.
        has_range = stated_conversion(surrogate, shape[-1]) or provenance.of(surrogate)
        preprocess = None if has_range else self._parts.preprocess
        if isinstance(surrogate, Bridge):
            surrogate = surrogate.adapted(shape, preprocess)
        else:
            surrogate = fitted(surrogate, shape, preprocess)
        if not has_gradients(surrogate):
            raise ValueError("The `surrogate` has no gradients. Give a Keras, PyTorch or JAX model.")
        if (classes := inputs.class_count(surrogate, shape)) != self.output_shape[1]:
            raise ValueError(
                f"The `surrogate` has {classes} classes, but the model has {self.output_shape[1]}."
            )
        return surrogate


HAS_OWN_GRADIENTS = (
    "The model has gradients of its own, so it takes no `surrogate`. To attack it with another model's "
    "gradients instead, pass it as a function of NumPy arrays."
)


def require_keras(model: Any, purpose: str) -> None:
    """Raise ValueError unless Keras computes all of `model`. `purpose`, such as "Export", names the need."""
    if not isinstance(model, keras.Layer):
        raise ValueError(f"{purpose} needs a Keras model, but got a {type(model).__name__}.")
    if bridges := _bridges_in(model):
        raise ValueError(
            f"{purpose} needs a Keras model. A {bridges[0].kind} can be attacked and evaluated only."
        )


def has_gradients(classifier: keras.Model) -> bool:
    """Whether `classifier` has gradients of its own. A bridge knows that once it has an image shape."""
    return all(bridge._parts.runtime.has_gradients for bridge in _bridges_in(classifier))


def surrogate_of(classifier: keras.Model) -> keras.Model | None:
    """The classifier whose gradients stand in for those that `classifier` lacks, if it was given one."""
    for parts in (bridge._parts for bridge in _bridges_in(classifier)):
        if parts.surrogate is not None:
            return parts.surrogate if parts.fitted_surrogate is None else parts.fitted_surrogate
    return None


def weights_of(classifier: keras.Model) -> Iterable[np.ndarray | bytes]:
    """The weights of `classifier`, one at a time. Those that a function reads are out of reach."""
    yield from (weight.numpy() for weight in classifier.weights)
    for bridge in _bridges_in(classifier):
        yield from bridge._parts.runtime.weights()


def stated_conversion(classifier: keras.Model, channels: int) -> tuple[bool, Any, Any] | None:
    """The `preprocess` that `classifier` was adapted with, as `conversion` gives it."""
    if not isinstance(classifier, Bridge):
        return conversion_in(classifier)
    return None if classifier.preprocess is None else conversion(classifier.preprocess, channels)


def require_unrounded_scores(classifier: keras.Model, images: np.ndarray, batch_size: int) -> None:
    """Raise ValueError if the probabilities for an image are exactly 0 and 1, which no attack can follow."""
    for bridge in _bridges_in(classifier):
        parts = bridge._parts
        if not (parts.fit and parts.fit.squash) or parts.surrogate is not None:
            continue
        if bridge.input_shape[1:] != images.shape[1:]:
            continue
        for start in range(0, len(images), batch_size):
            scores, fit = bridge._scores(tf.cast(images[start : start + batch_size], tf.float32))
            ranked = np.sort(np.hstack([scores, 1 - scores]) if fit.outputs == 1 else scores, axis=1)
            if ((ranked[:, -2] <= fit.floor) | (ranked[:, -2] >= 1)).any():
                raise ValueError(
                    f"The {bridge.kind} returns probabilities that have been rounded to 0 and 1, which hides "
                    "its logits from every attack. Have it return logits"
                    + ("." if parts.runtime.has_gradients else ", or give it a `surrogate`.")
                )


def can_run_in_graph(classifier: keras.Model) -> bool:
    """False where a graph could deadlock: TensorFlow has one thread, and the model may call TensorFlow."""
    may_need_thread = any(bridge._parts.runtime.may_use_tensorflow for bridge in _bridges_in(classifier))
    return not (may_need_thread and callbacks.has_one_thread())


def _bridges_in(classifier: keras.Model) -> list[Bridge]:
    return [layer for layer in all_layers(classifier) if isinstance(layer, Bridge)]


def _checked_scores(scores: np.ndarray, count: int) -> np.ndarray:
    """`(count, outputs)`, or ValueError."""
    if (
        scores.dtype.kind in "OSU"
        or scores.shape[:1] != (count,)
        or sum(n != 1 for n in scores.shape[1:]) > 1
    ):
        raise ValueError(f"it returns {scores.dtype} of shape {scores.shape}, not numbers (batch, classes).")
    if scores.size == count and scores.dtype.kind in "biu":
        raise ValueError("it returns the predicted classes. Have it return a score for each class.")
    return np.array(scores, np.float64 if scores.dtype == np.float64 else np.float32).reshape(count, -1)


def _gradient_of(surrogate: keras.Model | None, images: tf.Tensor, upstream: tf.Tensor) -> tf.Tensor:
    if surrogate is None:
        raise ValueError("The model has no gradients. Give it a `surrogate` that has them.")
    with tf.GradientTape(watch_accessed_variables=False) as tape:
        tape.watch(images)
        logits = forward.logits(surrogate)(images)
    return tape.gradient(logits, images, output_gradients=upstream, unconnected_gradients="zero")
