import keras
import numpy as np
import pytest
import tensorflow as tf

from roboc_keras.training import FusedAdamW, MomentumSGD, Muon, Trapezoid, muon

GRADIENTS = np.random.default_rng(0).normal(size=(3, 5)).astype(np.float32)


def after_three_steps(optimizer):
    weight = keras.Variable(np.ones(5, np.float32))
    for gradient in GRADIENTS:
        optimizer.apply([tf.constant(gradient)], [weight])
    return weight.numpy()


def test_the_paper_s_weight_decay_passes_through_momentum():
    weight, velocity = np.ones(5), np.zeros(5)
    for rate, gradient in zip((0.1, 0.1, 0.01), GRADIENTS, strict=True):
        velocity = 0.9 * velocity + gradient + 0.05 * weight
        weight = weight - rate * velocity
    rate = keras.optimizers.schedules.PiecewiseConstantDecay([1], [0.1, 0.01])
    reloaded = keras.optimizers.deserialize(keras.optimizers.serialize(MomentumSGD(rate, l2=0.05)))
    np.testing.assert_allclose(after_three_steps(reloaded), weight, atol=1e-6)


def test_fused_adamw_equals_keras_s():
    options = {"learning_rate": 0.1, "weight_decay": 0.2, "global_clipnorm": 1.0}
    np.testing.assert_allclose(
        after_three_steps(FusedAdamW(**options)),
        after_three_steps(keras.optimizers.AdamW(**options)),
        atol=1e-5,
    )


def test_trapezoid_rises_holds_and_falls():
    rates = Trapezoid(peak=4.0, steps=8, rising_steps=2, falling_steps=4)(np.arange(10))
    np.testing.assert_allclose(rates, [2, 4, 4, 4, 4, 3, 2, 1, 0, 0])


def newton_schulz(matrix):
    """On the singular values, to which each iteration applies the same quintic."""
    left, values, right = np.linalg.svd(matrix / np.linalg.norm(matrix), full_matrices=False)
    for _ in range(4):
        values = 3.4445 * values - 4.775 * values**3 + 2.0315 * values**5
    return (left * values) @ right


@pytest.mark.parametrize("seed", range(6))
def test_orthogonalising_matches_a_plain_reference(seed):
    random = np.random.default_rng(seed)
    rows, columns = random.integers(1, 200, 2)
    matrix = random.normal(size=(rows, columns)) * random.lognormal(0, 2, columns)
    np.testing.assert_allclose(
        muon.orthogonalised(np.float32(matrix) * tf.ones([])), newton_schulz(matrix), atol=2e-3
    )
    assert not muon.orthogonalised(tf.zeros((rows, columns))).numpy().any()


@pytest.mark.parametrize("share_of_zeros", [0.5, 1.0])
def test_sparse_steps_grow_with_the_weights_and_never_vanish(share_of_zeros):
    random = np.random.default_rng(0)
    start, gradient = random.normal(size=(2, 12, 4)).astype(np.float32)
    start *= random.uniform(size=start.shape) > share_of_zeros
    kernel = keras.Variable(start.reshape(2, 2, 3, 4))
    optimizer = keras.optimizers.deserialize(keras.optimizers.serialize(Muon(0.1, 0.0, sparse=True)))
    optimizer.apply([tf.constant(gradient.reshape(kernel.shape))], [kernel])
    sizes = np.abs(start) / (np.sqrt(np.mean(start**2)) or 1)
    steps = start - kernel.numpy().reshape(12, 4)
    np.testing.assert_allclose(steps, 0.1 * newton_schulz(gradient) * (sizes + 0.005) ** 0.6, atol=1e-5)
    assert steps.all()


def test_muon_moves_kernels_and_leaves_the_rest_to_adam():
    gradients = np.random.default_rng(0).normal(size=(3, 2, 2, 3, 4)).astype(np.float32)
    kernel, bias = keras.Variable(np.ones((2, 2, 3, 4), np.float32)), keras.Variable(np.ones(5, np.float32))
    optimizer = keras.optimizers.deserialize(keras.optimizers.serialize(Muon(0.1, 0.5, adam_ratio=0.2)))
    expected, velocity = np.ones((12, 4)), 0
    for gradient, to_bias in zip(gradients, GRADIENTS, strict=True):
        optimizer.apply([tf.constant(gradient), tf.constant(to_bias)], [kernel, bias])
        velocity = 0.9 * velocity + gradient
        expected = 0.95 * expected - 0.1 * newton_schulz((gradient + 0.9 * velocity).reshape(12, 4))
    np.testing.assert_allclose(kernel.numpy().reshape(12, 4), expected, atol=1e-4)
    adam = keras.optimizers.Adam(0.02, beta_2=0.99, epsilon=1e-8)
    np.testing.assert_allclose(bias.numpy(), after_three_steps(adam), atol=1e-5)
