"""Which images get which proofs, as a folder is classified batch by batch."""

import keras
import numpy as np

import roboc_keras as rk
from roboc_keras import bounds
from roboc_keras.serving.prediction import PERIOD, SAMPLE, TRIED_FIRST, Predictor


def test_proofs_thin_out_while_none_succeeds_and_return_with_the_first(monkeypatch):
    tried = {"verify": 0, "certify": 0}

    def proving_bright_images(name):
        def proof(classifier, images, classes, ball):
            tried[name] += len(images)
            return images.mean(axis=(1, 2, 3)) > 0.5

        return proof

    for name in tried:
        monkeypatch.setattr(bounds, name, proving_bright_images(name))
    model = keras.Sequential([keras.Input((4, 4, 1)), keras.layers.Flatten(), keras.layers.Dense(3)])
    dark = np.random.default_rng(0).random((PERIOD, 4, 4, 1), np.float32) / 2
    predictor = Predictor(model, dark, rk.Linf(0.01))

    assert not predictor(dark).certified.any()
    assert tried == {"verify": TRIED_FIRST, "certify": SAMPLE - TRIED_FIRST}
    assert not predictor(dark).certified.any()
    assert tried == {"verify": TRIED_FIRST, "certify": 2 * SAMPLE - TRIED_FIRST}
    assert predictor(1 - dark).certified.all()
