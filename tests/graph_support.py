"""Small models that between them use every kind of layer, with no weight left at its initial value."""

import functools

import keras
import numpy as np
from keras import layers

from roboc_keras.layers import NamedDense, OrthogonalDense

SHAPE = (9, 8, 2)
CLASSES = 4


def images(count=5, seed=0, shape=SHAPE):
    return np.random.default_rng(seed).uniform(size=(count, *shape)).astype("float32")


def shaken(model, seed=0):
    rng = np.random.default_rng(seed)
    for weight in model.weights:
        if "variance" in weight.name:
            weight.assign(rng.uniform(0.5, 2, weight.shape))
        elif weight.name in ("bias", "beta", "moving_mean", "lora_kernel_b"):
            weight.assign(rng.normal(0, 0.3, weight.shape))
        elif weight.name == "gamma":
            weight.assign(rng.normal(0, 1, weight.shape))
    return model


def chain(*body, head=None, shape=SHAPE):
    return keras.Sequential([keras.Input(shape), *body, layers.Flatten(), head or layers.Dense(CLASSES)])


def prelu(slope, shared_axes=(1, 2, 3)):
    return layers.PReLU(keras.initializers.Constant(slope), shared_axes=list(shared_axes))


def pooled_prelu(slope):
    return chain(layers.Conv2D(3, 3), prelu(slope), layers.MaxPooling2D())


def residual():
    inputs = keras.Input(SHAPE)
    x = layers.Normalization(mean=[0.4, 0.6], variance=[0.1, 0.2])(inputs)
    stem = layers.Conv2D(4, 3, padding="same", use_bias=False)(x)
    x = prelu(0.25)(layers.BatchNormalization()(stem))
    x = layers.BatchNormalization(scale=False, center=False)(layers.Conv2D(4, 3, padding="same")(x))
    x = layers.ReLU()(layers.Add()([x, stem]))
    return keras.Model(inputs, OrthogonalDense(CLASSES)(layers.GlobalAveragePooling2D()(x)))


def branching():
    inputs = keras.Input(SHAPE)
    shared = layers.Conv2D(2, 3, padding="same", activation="tanh")
    once = shared(keras.ops.flip(1 - (inputs - 0.5) / 0.25, axis=-1))
    twice = keras.ops.relu(shared(once) * -2 + once + 0.1)
    # The activation has a second reader, so it must stay before the pooling.
    pools = [layers.MaxPooling2D()(twice), layers.AveragePooling2D(2)(twice)]
    x = layers.Concatenate()([layers.Average()(pools), *pools, layers.AveragePooling2D(2)(inputs)])
    return keras.Model(inputs, NamedDense(CLASSES)(layers.GlobalMaxPooling2D()(x)))


def nested():
    inner = keras.Sequential([keras.Input(SHAPE), layers.Conv2D(2, 3, padding="same"), layers.Dropout(0.5)])
    middle = keras.Sequential([inner, layers.BatchNormalization(), layers.Activation("elu"), inner])
    return chain(layers.Rescaling([2.0, -3.0], [0.5, 1.0]), middle, layers.Identity())


def separable():
    return chain(
        layers.ZeroPadding2D(((1, 0), (0, 2))),
        layers.DepthwiseConv2D(3, depth_multiplier=2),
        layers.BatchNormalization(),
        layers.LeakyReLU(1.5),
        layers.SeparableConv2D(4, 3, dilation_rate=2, padding="same", activation="sigmoid"),
        layers.Conv2D(2, 2, dilation_rate=2),
        layers.BatchNormalization(axis=1),
        layers.PReLU(keras.initializers.RandomNormal(0, 1, seed=0)),
        layers.MaxPooling2D(3, 2, "same"),
        layers.UpSampling2D(),
        layers.Cropping2D(1),
        layers.Reshape((-1, 2)),
        layers.Conv1D(3, 2),
        layers.Dense(3, "softplus"),
    )


def channels_first():
    convolution = layers.Conv2D(3, 3, 2, activation="relu", data_format="channels_first")
    return chain(layers.Permute((3, 1, 2)), convolution, layers.BatchNormalization(axis=1))


def linear_ending():
    stack = [layers.Conv2D(3, 4, 2, "same", activation="relu"), layers.MaxPooling2D(), layers.Flatten()]
    stack += [layers.BatchNormalization(), layers.Dense(6), layers.Dropout(0.5), layers.Dense(CLASSES)]
    return keras.Sequential([keras.Input(SHAPE), *stack, layers.BatchNormalization()])


def low_rank():
    model = chain(layers.Conv2D(3, 3, activation="relu"), head=layers.Dense(CLASSES, "tanh"))
    model.layers[0].enable_lora(2)
    model.layers[-1].enable_lora(2)
    return model


class DoubledDense(layers.Dense):
    def call(self, inputs):
        return 2 * super().call(inputs)


class StandardisedConv(layers.Conv2D):
    def convolution_op(self, inputs, kernel):
        return super().convolution_op(inputs, kernel - keras.ops.mean(kernel))


class NegatedSequential(keras.Sequential):
    def call(self, inputs, training=None, mask=None):
        return -super().call(inputs, training=training, mask=mask)


class Subclassed(keras.Model):
    def __init__(self, activation=None):
        super().__init__(name="culprit")
        self.inner = chain(head=layers.Dense(CLASSES, activation))

    def call(self, inputs):
        return self.inner(inputs * inputs)


def quantised():
    model = chain(head=layers.Dense(CLASSES, name="culprit"))
    model.layers[-1].quantize("int8")
    return model


def mixed_precision():
    first = layers.Conv2D(3, 3, dtype="mixed_bfloat16", name="culprit")
    return chain(first, layers.BatchNormalization(dtype="mixed_bfloat16"), layers.ReLU())


def split():
    inputs = keras.Input(SHAPE)
    left, right = keras.ops.split(inputs, 2, axis=-1)
    return keras.Model(inputs, layers.Dense(CLASSES)(layers.Flatten()(left * right)), name="culprit")


def masked():
    stack = [layers.Reshape((-1, 2)), layers.ReLU(threshold=0.6), layers.Masking(), layers.Dense(CLASSES)]
    return keras.Sequential([keras.Input(SHAPE), *stack, layers.GlobalAveragePooling1D()], name="culprit")


BOUNDED = {
    "prelu": lambda: pooled_prelu(0.25),
    "negative_prelu": lambda: pooled_prelu(-0.7),
    "threshold": lambda: chain(layers.ReLU(0.9, threshold=0.5), layers.Dense(3, layers.LeakyReLU(0.1))),
    "gelu": lambda: chain(layers.Conv2D(3, 3, activation="gelu"), layers.MaxPooling2D()),
    "steep_prelu": lambda: pooled_prelu(1.6),
    **{
        f.__name__: f
        for f in (residual, branching, nested, separable, channels_first, linear_ending, low_rank)
    },
}
UNBOUNDED = {
    "exponential": lambda: chain(layers.Conv2D(3, 3, activation="exponential", name="culprit")),
    "layer_norm": lambda: chain(layers.Conv2D(3, 3), layers.LayerNormalization(name="culprit")),
    "own_call": lambda: chain(head=DoubledDense(CLASSES, name="culprit")),
    "own_convolution": lambda: chain(StandardisedConv(3, 3, name="culprit"), layers.BatchNormalization()),
    "own_sequential": lambda: chain(NegatedSequential([layers.Conv2D(3, 3)], name="culprit")),
    "subclassed": Subclassed,
    **{f.__name__: f for f in (quantised, mixed_precision, split, masked)},
}


@functools.cache
def built(name):
    """Shared between tests, so not to be changed."""
    keras.utils.set_random_seed(0)
    return shaken((BOUNDED | UNBOUNDED)[name]())
