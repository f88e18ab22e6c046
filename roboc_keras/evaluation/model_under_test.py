"""The classifier under evaluation, and the stand-in that attacks get when its outputs would mislead them."""

import re
from collections.abc import Iterator

import keras
import numpy as np
import tensorflow as tf

from roboc_keras import adapters, arrays, bounds, forward
from roboc_keras.attacks import Attack
from roboc_keras.attacks.compiled import CompiledClassifier
from roboc_keras.data import as_pixels
from roboc_keras.evaluation.results import Gradients
from roboc_keras.evaluation.saved_model import SavedClassifier
from roboc_keras.files import digest

USUAL_BATCH = 64
DRAWS = 8
"""How many passes of a random classifier are averaged."""
_SMALLEST_PROBABILITY = 1e-36


class ModelUnderTest:
    """`predict` calls the classifier itself; attacks run on `compiled`.

    `probe` is a few images. With `prune`, attacks may get a smaller, equivalent copy.
    That pays in a long evaluation, but a copy has to be compiled anew. A `batch_size` of None is fitted to
    the classifier.
    """

    def __init__(
        self, classifier: keras.Model, probe: np.ndarray, batch_size: int | None, prune: bool = False
    ) -> None:
        def fitting(passes: int) -> int:
            if batch_size is not None:
                return batch_size
            most = forward.batch_size(classifier, probe.shape[1:], most=passes * USUAL_BATCH)
            return max(most // passes, 2)

        self.classifier, self._probe = classifier, probe
        self.gradients = gradients_of(classifier)
        attacked = bounds.without_dead_units(classifier, probe.shape[1:]) if prune else classifier
        self.compiled = CompiledClassifier(attacked, fitting(1))
        self.compiled.check(probe)
        try:
            self.compiled.refuse_probabilities(probe)
        except ValueError:
            self._take_logarithms(probe)
        first, second = self.logits(probe), self.logits(probe)
        finite = np.isfinite(first) & np.isfinite(second)
        # The tolerance is for accelerators, whose rounding can differ from one pass to the next.
        tolerance = 1e-4 * np.abs(first[finite]).max(initial=0)
        self.random = not np.allclose(first[finite], second[finite], rtol=0, atol=tolerance)
        if self.random:
            self.compiled = CompiledClassifier(_Averaged(self.compiled.classifier), fitting(DRAWS))
        self._earlier_nonfinite = self.compiled.nonfinite_gradients

    @property
    def batch_size(self) -> int:
        return self.compiled.batch_size

    @property
    def met_nonfinite_gradients(self) -> bool:
        """Whether any gradient of this evaluation has held NaN or an infinite value."""
        return self.compiled.nonfinite_gradients > self._earlier_nonfinite

    def allows(self, attack: Attack) -> bool:
        return self.gradients != "none" or not attack.needs_gradients

    def logits(self, images: np.ndarray) -> np.ndarray:
        """Those that attacks see."""
        return self.compiled.logits(images)

    def predict(self, images: np.ndarray) -> np.ndarray:
        return predictions(self.classifier, images, self.batch_size)

    def obstacle(self) -> str | None:
        """Why there can be no certificate, if so."""
        if isinstance(self.classifier, SavedClassifier):
            return "A SavedModel does not keep its layers. Evaluate the .keras file to get one."
        if isinstance(self.classifier, adapters.Bridge):
            return f"Bounds need Keras layers on TensorFlow, which this {self.classifier.kind} does not have."
        return "The classifier is random." if self.random else bounds.obstacle(self.classifier)

    def weights_digest(self) -> str | None:
        """None where the weights are hidden, as in a function."""
        weights = [digest(weight) for weight in adapters.weights_of(self.classifier)]
        return digest(weights) if weights else None

    def surrogate_digest(self) -> str | None:
        surrogate = adapters.surrogate_of(self.classifier)
        return None if surrogate is None else behaviour_digest(surrogate, self._probe)

    def architecture(self) -> str:
        """The layers of a Keras model and their settings, as text."""
        return re.sub(r'"shared_object_id": \d+', "", self.classifier.to_json())

    def _take_logarithms(self, probe: np.ndarray) -> None:
        runner_up = np.sort(self.logits(probe), axis=1)[:, -2]
        if (runner_up <= _SMALLEST_PROBABILITY).any():
            raise ValueError(
                "The classifier returns probabilities that have been rounded to 0 and 1, which hides its "
                "logits from every attack. Remove its final softmax, and evaluate that model."
            )
        self.compiled = CompiledClassifier(_Logarithm(self.classifier), self.batch_size)


def gradients_of(classifier: keras.Model) -> Gradients:
    if adapters.has_gradients(classifier):
        return "own"
    return "none" if adapters.surrogate_of(classifier) is None else "surrogate"


def predictions(classifier: keras.Model, images: np.ndarray, batch_size: int) -> np.ndarray:
    """The classes that `classifier` gives, called as its user would call it; -1 for NaN outputs."""
    classes = [predicted(outputs) for outputs in _outputs(classifier, images, batch_size)]
    return np.concatenate([np.empty(0, np.int64), *classes])


@forward.true_float32()
def behaviour_digest(classifier: keras.Model, images: np.ndarray) -> str:
    """A digest of the weights that can be read, and of the outputs for `images` and for noise.

    It stands for a model that no file holds whole, such as one that the user's code builds.
    """
    size = forward.batch_size(classifier, images.shape[1:], USUAL_BATCH)
    noise = np.random.default_rng(0).random((size, *images.shape[1:]), np.float32)
    outputs = (_outputs(classifier, inputs, size) for inputs in (images, noise))
    return digest(iter(adapters.weights_of(classifier)), *outputs)


def _outputs(classifier: keras.Model, images: np.ndarray, batch_size: int) -> Iterator[np.ndarray]:
    for start in range(0, len(images), batch_size):
        batch = as_pixels(images[start : start + batch_size])
        # Without AVX-512, oneDNN convolves a lone image hundreds of times slower than a pair.
        padded = batch.repeat(2, axis=0) if len(batch) == 1 < batch_size else batch
        yield np.asarray(classifier(tf.constant(padded), training=False), np.float32)[: len(batch)]
        arrays.release(images)


def predicted(logits: np.ndarray) -> np.ndarray:
    return np.where(np.isnan(logits).any(axis=1), -1, logits.argmax(axis=1))


class _StandIn(keras.Model):
    def __init__(self, classifier: keras.Model) -> None:
        super().__init__(dtype="float32", name="stand_in")
        self.classifier = classifier
        self.built = True


class _Logarithm(_StandIn):
    """Log-probabilities, which have the same margins as the logits beneath a softmax."""

    def call(self, images: tf.Tensor) -> tf.Tensor:
        probabilities = tf.cast(self.classifier(images, training=False), tf.float32)
        return tf.math.log(tf.maximum(probabilities, _SMALLEST_PROBABILITY))


class _Averaged(_StandIn):
    """The mean logits of several passes (Athalye et al., 2018, Section 4.2)."""

    def __init__(self, classifier: keras.Model) -> None:
        super().__init__(classifier)
        # Made once: under a global seed, every new trace would repeat the same draws.
        self._logits_of = forward.logits(classifier)

    def call(self, images: tf.Tensor) -> tf.Tensor:
        return tf.add_n([self._logits_of(images) for _ in range(DRAWS)]) / DRAWS
