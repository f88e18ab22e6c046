import keras
import numpy as np
import tensorflow as tf

from roboc_keras.training import FusedAdamW, MomentumSGD, Trapezoid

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
