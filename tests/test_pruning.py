import keras
import numpy as np
import pytest
from keras import layers

import roboc_keras as rk

SHAPE = (9, 7, 2)


def half_dead(seed, *ending):
    """A chain in which about half of each hidden layer's biases lie too low for the unit ever to fire."""
    keras.utils.set_random_seed(seed)
    hidden = [
        layers.Conv2D(8, 3, padding="same", activation="relu"),
        layers.Conv2D(8, 2, 2, activation="relu"),
    ]
    dense = layers.Dense(12, "relu")
    tail = [layers.MaxPooling2D(padding="same"), layers.Flatten(), layers.Dropout(0.5), dense, *ending]
    model, random = keras.Sequential([keras.Input(SHAPE), *hidden, *tail]), np.random.default_rng(seed)
    for layer in (*hidden, dense):
        layer.bias.assign(random.permutation(np.resize([-1e3, 0.2, -1e3, -0.3], layer.bias.shape)))
    return model


@pytest.mark.parametrize("seed", range(4))
def test_the_pruned_copy_is_smaller_and_gives_the_same_outputs(seed):
    ending = [layers.Dense(3, "softmax")] if seed % 2 else [layers.Dense(8), rk.OrthogonalDense(3)]
    model = half_dead(seed, *ending)
    pruned = rk.bounds.without_dead_units(model, SHAPE)
    assert pruned.count_params() < 0.6 * model.count_params()
    images = np.random.default_rng(seed).random((64, *SHAPE), np.float32)
    images[32:] = images[32:].round()
    assert np.ptp(model(images), axis=0).min() > 0
    np.testing.assert_allclose(pruned(images), model(images), atol=1e-5)


def test_other_models_are_left_alone():
    normalised = half_dead(0, layers.BatchNormalization(), layers.Dense(3))
    for model in (normalised, rk.models.resnet32(SHAPE, depth=8), rk.models.strided_cnn(SHAPE)):
        assert rk.bounds.without_dead_units(model, SHAPE) is model


def test_activations_may_be_layers_of_their_own():
    stack = [layers.Flatten(), layers.Dense(12), layers.ReLU(2.0), layers.Dense(3)]
    model = keras.Sequential([keras.Input(SHAPE), *stack])
    stack[1].bias.assign(np.resize([-1e3, 1.0], 12))
    pruned, images = rk.bounds.without_dead_units(model, SHAPE), np.float32(np.eye(126).reshape(-1, *SHAPE))
    assert pruned.layers[1].units == 6
    np.testing.assert_allclose(pruned(images), model(images), atol=1e-5)
