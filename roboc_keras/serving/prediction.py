"""What an export would answer, straight from the classifier."""

from collections.abc import Callable
from typing import NamedTuple

import keras
import numpy as np
import tensorflow as tf

from roboc_keras import adapters, bounds, forward, provenance
from roboc_keras.balls import Ball
from roboc_keras.data import as_pixels
from roboc_keras.forward.running import live_logits
from roboc_keras.serving.signatures import calibrated

TRIED_FIRST = 16
"""If none of the first so many images is proved, the rest get intervals alone, which cost far less."""
SAMPLE, PERIOD = 256, 4096
"""Until an image is proved, even intervals take only the first `SAMPLE` images of every `PERIOD`."""


class Predictions(NamedTuple):
    """For each image: its class, that class's probability, and whether the whole ball provably gets it.

    The probability is NaN where the classifier returns NaN. `certified` is None without a ball.
    """

    classes: np.ndarray
    probabilities: np.ndarray
    certified: np.ndarray | None


class Predictor:
    """Classifies batches of images like those of `probe`, with the temperature in the classifier's record.

    `ball` needs a classifier that bounds cover.
    """

    @forward.true_float32()
    def __init__(self, classifier: keras.Model, probe: np.ndarray, ball: Ball | None = None) -> None:
        shape = probe.shape[1:]
        forward.agrees(classifier, probe)
        adapters.require_input_range(classifier, probe)
        self._logits_of = live_logits(classifier)
        if adapters.can_run_in_graph(classifier):
            pixels = tf.TensorSpec((None, *shape), tf.float32)
            self._logits_of = tf.function(self._logits_of, [pixels], autograph=False)
        temperature = (provenance.of(classifier) or provenance.Provenance()).temperature
        self._probabilities_of = calibrated(classifier, self._logits_of, shape, temperature)
        self._classifier, self._ball = classifier, ball
        self._seen, self._has_proved = 0, False

    @forward.true_float32()
    def __call__(self, images: np.ndarray) -> Predictions:
        """`images` are uint8, or floats in [0, 1]."""
        pixels = as_pixels(images)
        # Without AVX-512, oneDNN convolves a lone image hundreds of times slower than a pair.
        padded = pixels.repeat(2, axis=0) if len(pixels) == 1 else pixels
        with adapters.original_errors():
            logits = self._logits_of(tf.constant(padded))[: len(pixels)]
        classes = np.argmax(logits, axis=1)
        probabilities = np.asarray(self._probabilities_of(logits))[np.arange(len(classes)), classes]
        if self._ball is None:
            return Predictions(classes, probabilities, None)
        return Predictions(classes, probabilities, self._certified(pixels, classes, self._ball))

    def _certified(self, pixels: np.ndarray, classes: np.ndarray, ball: Ball) -> np.ndarray:
        def by(proof: Callable[..., np.ndarray], rows: np.ndarray) -> None:
            if len(rows):
                proved[rows] = proof(self._classifier, pixels[rows], classes[rows], ball)

        proved, rows = np.zeros(len(pixels), bool), np.arange(len(pixels))
        first, rest = np.split(rows, [max(TRIED_FIRST - self._seen, 0)])
        by(bounds.verify, first)
        if not (self._has_proved or proved.any()):
            by(bounds.certify, rest[(self._seen + rest) % PERIOD < SAMPLE])
        self._seen, self._has_proved = self._seen + len(rows), self._has_proved or bool(proved.any())
        if self._has_proved:
            by(bounds.verify, rest[~proved[rest]])
        return proved
