"""Shared by the tests of heads. Nothing here needs the TensorFlow backend."""

import contextlib

import keras
import numpy as np

from roboc_keras.layers import OrthogonalDense

to_numpy = keras.ops.convert_to_numpy


def random(*shape, seed=0):
    return np.random.default_rng(seed).random(shape, np.float32)


def vector_classifier(width=8, classes=3, head=OrthogonalDense, **options):
    keras.utils.set_random_seed(0)
    return keras.Sequential([keras.Input((5,)), keras.layers.Dense(width), head(classes, **options)])


@contextlib.contextmanager
def policy(name):
    keras.config.set_dtype_policy(name)
    try:
        yield
    finally:
        keras.config.set_dtype_policy("float32")
