"""Bounds on networks with BatchNorm, in training: every term sees the clean images' statistics."""

import keras
import numpy as np
import pytest
import tensorflow as tf
from keras import layers

import roboc_keras as rk
from roboc_keras.objectives import Network
from tests.training_support import mirrored

EPSILON, LABELS = 0.05, np.array([0, 1, 2, 1, 0, 2], np.int32)
IMAGES, ATTACKED = np.random.RandomState(0).uniform(0.1, 0.9, (2, 6, 5)).astype(np.float32)


def normalised(**options):
    keras.utils.set_random_seed(0)
    norm = layers.BatchNormalization(momentum=0.9, **options)
    model = keras.Sequential([keras.Input((5,)), layers.Dense(4), norm, layers.ReLU(), layers.Dense(3)])
    norm.set_weights([[1.5, -0.7, 1.0, 0.4], [0.2, 0.1, -0.3, 0.5], [3.0] * 4, [9.0] * 4] @ np.eye(4))
    return model


def reference_loss(weights, alpha, statistics=None):
    """α CE(x) + (1 − α) [0.6 CE(x′) + 0.4 bound], in float64."""
    kernel, bias, gamma, beta, _, _, head, head_bias = weights
    hidden = IMAGES @ kernel + bias
    mean, variance = statistics or (hidden.mean(axis=0), hidden.var(axis=0))
    scale = gamma / np.sqrt(variance + 1e-3)
    total = 0.0
    for clean, worst, label in zip(IMAGES, ATTACKED, LABELS, strict=True):
        gaps, offsets = head - head[:, [label]], head_bias - head_bias[label]
        center, attacked = ((x @ kernel + bias - mean) * scale + beta for x in (clean, worst))
        radius = EPSILON * np.abs(kernel * scale).sum(axis=0)
        ends = [np.maximum(center + sign * radius, 0)[:, None] * gaps for sign in (-1, 1)]
        margins = [
            np.maximum(center, 0) @ gaps,
            np.maximum(attacked, 0) @ gaps,
            np.maximum(*ends).sum(axis=0),
        ]
        losses = [np.log(np.exp(each + offsets).sum()) for each in margins]
        total += alpha * losses[0] + (1 - alpha) * (0.6 * losses[1] + 0.4 * losses[2])
    return total / len(IMAGES)


def loss_and_gradient(model, alpha):
    objective = rk.objectives.CrossEntropy(alpha=alpha, bound_weight=0.4)
    with tf.GradientTape() as tape:
        images, attacked, labels = map(tf.constant, (IMAGES, ATTACKED, LABELS))
        loss = tf.reduce_mean(objective(Network(model, training=True), images, attacked, labels, EPSILON))
    return loss, tape.gradient(loss, model.weights[0].value)


@pytest.mark.parametrize(
    ("alpha", "options"), [(0.3, {}), (0.0, {}), (0.3, {"synchronized": True}), (0.3, {"trainable": False})]
)
def test_the_loss_and_its_gradient_match_a_plain_reference(alpha, options):
    model = normalised(**options)
    weights = [weight.astype(np.float64) for weight in model.get_weights()]
    frozen = None if options.get("trainable", True) else (weights[4], weights[5])

    def at(kernel):
        return reference_loss([kernel, *weights[1:]], alpha, frozen)

    nudges = 1e-6 * np.eye(20).reshape(20, 5, 4)
    expected = np.reshape([(at(weights[0] + d) - at(weights[0] - d)) / 2e-6 for d in nudges], (5, 4))
    loss, gradient = loss_and_gradient(model, alpha)
    assert float(loss) == pytest.approx(at(weights[0]), rel=1e-3)
    np.testing.assert_allclose(gradient, expected, atol=3e-3 * np.abs(expected).max())


def test_the_moving_statistics_follow_the_clean_images_alone():
    model = normalised()
    hidden = IMAGES @ model.get_weights()[0]
    loss_and_gradient(model, alpha=0.3)
    mean, variance = model.get_weights()[4:6]
    np.testing.assert_allclose(mean, 0.9 * 3 + 0.1 * hidden.mean(axis=0), rtol=1e-6)
    np.testing.assert_allclose(variance, 0.9 * 9 + 0.1 * hidden.var(axis=0), rtol=1e-6)


@pytest.mark.parametrize(("replicas", "precision"), [(2, "float32"), (1, "bfloat16")])
def test_it_trains_on_replicas_and_in_half_precision(replicas, precision):
    def trained(replicas, precision):
        strategy = mirrored(replicas) if replicas > 1 else tf.distribute.get_strategy()
        with strategy.scope():
            objective = rk.objectives.CrossEntropy(alpha=0.3, bound_weight=1.0)
            attack = rk.attacks.FGSM(rk.Linf(EPSILON))
            trainer = rk.AdversarialTrainer(normalised(), objective, attack, precision=precision)
            trainer.compile(keras.optimizers.SGD(0.01))
        # Each replica gets the same images, and so the same statistics.
        images, labels = np.tile(IMAGES, (replicas, 1)), np.tile(LABELS, replicas)
        trainer.fit(images, labels, batch_size=len(labels), shuffle=False, verbose=0)
        return np.concatenate([weight.ravel() for weight in trainer.classifier.get_weights()])

    tolerance = 1e-5 if precision == "float32" else 1e-2
    np.testing.assert_allclose(trained(replicas, precision), trained(1, "float32"), atol=tolerance)
