"""Small classifiers, and plain NumPy answers to hold the attacks to."""

import keras
import numpy as np
import tensorflow as tf

ORDER = {"linf": np.inf, "l2": 2, "l1": 1}


def lengths(ball, perturbations):
    return np.linalg.norm(np.float64(perturbations).reshape(len(perturbations), -1), ORDER[ball.name], axis=1)


def assert_valid(ball, images, adversarial):
    assert adversarial.dtype == np.float32
    assert adversarial.shape == images.shape
    assert ((adversarial >= 0) & (adversarial <= 1)).all()
    assert (lengths(ball, np.float64(adversarial) - images) <= ball.epsilon * (1 + 1e-5) + 1e-6).all()


def linear(shape, classes, seed=0):
    model = keras.Sequential([keras.Input(shape), keras.layers.Flatten(), keras.layers.Dense(classes)])
    kernel = np.random.default_rng(seed).normal(size=(np.prod(shape), classes))
    model.set_weights([kernel, -0.5 * kernel.sum(axis=0)])
    return model


def sample(model, shape, count, low=0.0, high=1.0, seed=0):
    """Random images, labelled as the model sees them."""
    images = np.random.default_rng(seed).uniform(low, high, (count, *shape)).astype(np.float32)
    return images, predicted(model, images)


def predicted(model, images):
    return np.argmax(model(images), axis=1)


def exact_distances(ball, model, images, labels):
    """How far each image is from a linear model's nearest boundary, ignoring [0, 1]: lead / dual norm."""
    kernel, bias = map(np.float64, model.get_weights())
    dual = {"linf": 1, "l2": 2, "l1": np.inf}[ball.name]
    distances = []
    for image, label in zip(images, labels, strict=True):
        logits = image.ravel() @ kernel + bias
        distances.append(
            min(
                (logits[label] - logits[other]) / np.linalg.norm(kernel[:, label] - kernel[:, other], dual)
                for other in range(len(bias))
                if other != label
            )
        )
    return np.array(distances)


class Faulty(keras.Model):
    """A subclassed classifier whose faults are variables, so that one trace serves them all."""

    def __init__(self, inner):
        super().__init__()
        self.inner = inner
        self.gradient_factor = tf.Variable(tf.ones(inner.input_shape[1:]), trainable=False)
        self.nan_above = tf.Variable(np.inf, trainable=False)
        self.examples_seen = tf.Variable(0, dtype=tf.int64, trainable=False)

    def call(self, images):
        factor = self.gradient_factor.read_value()

        @tf.custom_gradient
        def distorted(images):
            return tf.identity(images), lambda upstream: upstream * factor

        self.examples_seen.assign_add(tf.shape(images, tf.int64)[0])
        return tf.where(images[:, :1, 0, 0] > self.nan_above, np.nan, self.inner(distorted(images)))

    def mend(self):
        self.gradient_factor.assign(tf.ones_like(self.gradient_factor))
        self.nan_above.assign(np.inf)
        self.examples_seen.assign(0)
