"""The networks that are timed, by name."""

import keras
import numpy as np
from keras import layers

import roboc_keras as rk


def vgg() -> keras.Model:
    """Wide, with BatchNorm, on 96×96 images: a kind of network on which nothing in the library was tuned."""
    stack = [keras.Input((96, 96, 3))]
    for filters in (24, 48, 96, 192):
        stack += [layers.Conv2D(filters, 3, padding="same"), layers.BatchNormalization(), layers.ReLU()]
        stack += [layers.MaxPooling2D()]
    return keras.Sequential([*stack, layers.GlobalAveragePooling2D(), layers.Dense(10)])


NETWORKS = {
    "shipped": lambda: rk.models.pretrained("fashion_mnist"),
    "small_cnn": lambda: rk.models.small_cnn((28, 28, 1)),
    "resnet32": lambda: rk.models.resnet32((32, 32, 3)),
    "resnet32_relu": lambda: rk.models.resnet32((32, 32, 3), relu=True),
    "wide_cnn": lambda: rk.models.wide_cnn((32, 32, 3)),
    "vgg": vgg,
}


def built(name: str) -> keras.Model:
    keras.utils.set_random_seed(0)
    return NETWORKS[name]()


def random_batch(model: keras.Model, size: int) -> tuple[np.ndarray, np.ndarray]:
    random = np.random.default_rng(0)
    return random.random((size, *model.input_shape[1:]), np.float32), random.integers(10, size=size)
