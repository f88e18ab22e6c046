"""The classifier under evaluation, and the stand-in that attacks get when its outputs would mislead them."""

import keras
import numpy as np
import tensorflow as tf

from roboc_keras import arrays, bounds, forward
from roboc_keras.attacks.compiled import CompiledClassifier
from roboc_keras.data import as_pixels
from roboc_keras.evaluation.saved_model import SavedClassifier

USUAL_BATCH = 64
DRAWS = 8
"""How many passes of a random classifier are averaged."""
_SMALLEST_PROBABILITY = 1e-36


class Subject:
    """`predict` asks the classifier itself; `victim` is what attacks run on. `probe` is a few images.

    With `prune`, attacks may get a smaller, equivalent copy. That pays in a long search, but a copy has to
    be compiled anew. A `batch_size` of None is fitted to the classifier.
    """

    def __init__(
        self, classifier: keras.Model, probe: np.ndarray, batch_size: int | None, prune: bool = False
    ) -> None:
        def fitting(passes: int) -> int:
            if batch_size is not None:
                return batch_size
            most = forward.batch_size(classifier, probe.shape[1:], most=passes * USUAL_BATCH)
            return max(most // passes, 2)

        self.classifier = classifier
        attacked = bounds.without_dead_units(classifier, probe.shape[1:]) if prune else classifier
        self.victim = CompiledClassifier(attacked, fitting(1))
        self.victim.check(probe)
        try:
            self.victim.refuse_probabilities(probe)
        except ValueError:
            self._take_logarithms(probe)
        first, second = self.victim.logits(probe), self.victim.logits(probe)
        finite = np.isfinite(first) & np.isfinite(second)
        # The tolerance is for accelerators, whose rounding can differ from one pass to the next.
        tolerance = 1e-4 * np.abs(first[finite]).max(initial=0)
        self.random = not np.allclose(first[finite], second[finite], rtol=0, atol=tolerance)
        if self.random:
            self.victim = CompiledClassifier(_Averaged(self.victim.classifier), fitting(DRAWS))
        self._earlier_nonfinite = self.victim.nonfinite_gradients

    @property
    def met_nonfinite_gradients(self) -> bool:
        """Whether any gradient of this evaluation has held NaN or an infinite value."""
        return self.victim.nonfinite_gradients > self._earlier_nonfinite

    def predict(self, images: np.ndarray) -> np.ndarray:
        """The classes that the classifier gives, called as its user would call it; -1 for NaN outputs."""
        classes, size = np.empty(len(images), np.int64), self.victim.batch_size
        for start in range(0, len(images), size):
            batch = as_pixels(images[start : start + size])
            # Without AVX-512, oneDNN convolves a lone image hundreds of times slower than a pair.
            padded = batch.repeat(2, axis=0) if len(batch) == 1 < size else batch
            outputs = np.asarray(self.classifier(tf.constant(padded), training=False), np.float32)
            classes[start : start + size] = predicted(outputs)[: len(batch)]
            arrays.release(images)
        return classes

    def obstacle(self) -> str | None:
        """Why there can be no certificate, if so."""
        if isinstance(self.classifier, SavedClassifier):
            return "A SavedModel does not keep its layers. Evaluate the .keras file to get one."
        return "The classifier is random." if self.random else bounds.obstacle(self.classifier)

    def _take_logarithms(self, probe: np.ndarray) -> None:
        runner_up = np.sort(self.victim.logits(probe), axis=1)[:, -2]
        if (runner_up <= _SMALLEST_PROBABILITY).any():
            raise ValueError(
                "The classifier returns probabilities that have been rounded to 0 and 1, which hides its "
                "logits from every attack. Remove its final softmax, and evaluate that model."
            )
        self.victim = CompiledClassifier(_Logarithm(self.classifier), self.victim.batch_size)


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
