import functools

import keras
import numpy as np
import tensorflow as tf

import roboc_keras as rk

SHAPE = (4, 4, 1)
BALL = rk.Linf(0.1)


def examples(count, classes=3, seed=0):
    random = np.random.default_rng(seed)
    return random.random((count, *SHAPE), np.float32), np.arange(count) % classes


def linear_classifier(*between, head=None):
    """Flatten, Dense to 8 features, and a head of 3 classes. Always the same weights."""
    start = keras.initializers.RandomNormal(stddev=0.5, seed=1)
    features = keras.layers.Dense(8, kernel_initializer=start)
    head = head or rk.OrthogonalDense(3, scale=2.0)
    return keras.Sequential([keras.Input(SHAPE), keras.layers.Flatten(), features, *between, head])


def trainer_of(classifier, objective=None, attack=None, optimizer=None, compiled=None, **options):
    """By default deterministic: two attack steps from the clean image, and plain SGD at rate 0.5."""
    objective = objective or rk.objectives.Compactness(alpha=0.3)
    attack = attack or rk.attacks.PGD(BALL, steps=2, step_size=0.06, random_start=False)
    trainer = rk.AdversarialTrainer(classifier, objective, attack, **options)
    trainer.compile(optimizer or keras.optimizers.SGD(0.5), **(compiled or {}))
    return trainer


def assert_same_weights(first, second, tolerance=1e-5):
    for one, other in zip(first.get_weights(), second.get_weights(), strict=True):
        np.testing.assert_allclose(one, other, atol=tolerance, rtol=0)


@functools.cache
def mirrored(replicas):
    """TensorFlow's default collectives serve one strategy in a process; the others reduce on one device."""
    reduction = None if replicas == 2 else tf.distribute.ReductionToOneDevice()
    return tf.distribute.MirroredStrategy([f"CPU:{number}" for number in range(replicas)], reduction)
