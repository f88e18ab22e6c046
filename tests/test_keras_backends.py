"""A Keras model is evaluated on any backend. test_backends.py runs this on PyTorch and JAX as well."""

import keras
import numpy as np

import roboc_keras as rk
from tests.attacks_support import exact_distances, linear


def test_a_keras_model_gets_its_exact_figure():
    shape, ball = (3, 3, 1), rk.Linf(0.03)
    model = linear(shape, 2)
    images = np.random.default_rng(0).uniform(0.3, 0.7, (8, *shape)).astype(np.float32)
    labels = keras.ops.convert_to_numpy(model(images)).argmax(axis=1)
    exact = np.mean(exact_distances(ball, model, images, labels) > ball.epsilon)
    flat = [keras.Input((9,)), keras.layers.Reshape(shape), keras.layers.Dropout(0.5)]
    users = keras.Sequential([*flat, model, keras.layers.Softmax()])
    assert 0 < exact < 1
    assert rk.evaluate(users, images, labels, ball, attacks="pgd3").robust_accuracy == exact
