"""Linear classifiers, whose true robust accuracy is known exactly, and ways to hide it."""

import dataclasses

import keras
import numpy as np

from roboc_keras.attacks import Attack

SHAPE = (6, 5, 1)
KERNEL = np.random.default_rng(0).normal(size=(30, 3)).astype(np.float32)
KERNEL -= KERNEL.mean(axis=0)


def linear(*before, scale=1.0, after=()):
    dense = keras.layers.Dense(3, use_bias=False)
    model = keras.Sequential([keras.Input(SHAPE), *before, keras.layers.Flatten(), dense, *after])
    dense.set_weights([scale * KERNEL])
    return model


def examples(count=60, seed=1):
    """Images far enough inside [0, 1] for small balls to fit. A tenth of the labels are wrong."""
    images = np.random.default_rng(seed).uniform(0.25, 0.75, (count, *SHAPE)).astype(np.float32)
    labels = (images.reshape(count, -1) @ KERNEL).argmax(axis=1)
    labels[::10] = (labels[::10] + 1) % 3
    return images, labels


def truly_robust(images, labels, ball, first=lambda pixels: pixels):
    """`first` is a rising function of each pixel that precedes the linear map; it needs an Linf ball."""
    robust = []
    for image, label in zip(images.reshape(len(images), -1).astype(np.float64), labels, strict=True):
        worst = []
        for rival in set(range(3)) - {label}:
            slope = KERNEL[:, rival] - KERNEL[:, label]
            if ball.name == "linf":
                worst.append(first(image + ball.epsilon * np.sign(slope)) @ slope)
            else:
                worst.append(
                    image @ slope + ball.epsilon * np.linalg.norm(slope, 2 if ball.name == "l2" else np.inf)
                )
        robust.append(max(worst) < 0)
    return np.array(robust)


class Apply(keras.Layer):
    """Any function, in a layer that bounds know nothing of."""

    def __init__(self, function):
        super().__init__()
        self.function = function

    def call(self, inputs):
        return self.function(inputs)


class Opaque(keras.Model):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def call(self, images):
        return self.function(images)


@dataclasses.dataclass(frozen=True)
class Shift(Attack):
    """A user's own attack, which needs no graph: it adds `by` to every pixel."""

    by: float = 0.0
    name = "shift"

    def perturb(self, classifier, examples, random):
        return examples.images + np.float32(self.by)
