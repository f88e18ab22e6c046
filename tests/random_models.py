"""Seeded random Keras classifiers, built from the idioms that users write."""

import keras
import numpy as np
from keras import layers

from tests.graph_support import shaken

SHAPE = (8, 7, 3)


def _pick(rng, *options):
    return options[rng.integers(len(options))]


def _convolution(rng, x):
    kind = _pick(rng, layers.Conv2D, layers.SeparableConv2D)
    activation = _pick(rng, None, "relu", "tanh", "elu")
    options = {"strides": _pick(rng, 1, 2), "use_bias": _pick(rng, True, False), "activation": activation}
    return kind(_pick(rng, 2, 3, 5), _pick(rng, 1, 2, 3), padding="same", **options)(x)


def _residual(rng, x):
    shared = layers.Conv2D(x.shape[-1], 3, padding="same")
    branch = shared(layers.ReLU()(layers.BatchNormalization()(shared(x))))
    merge = _pick(rng, layers.Add(), layers.Average(), layers.Concatenate(), lambda pair: pair[0] + pair[1])
    return merge([x, branch])


def _scaling(rng, x):
    channels = x.shape[-1]
    return _pick(
        rng,
        layers.BatchNormalization(axis=_pick(rng, -1, 1), scale=_pick(rng, True, False)),
        layers.Normalization(mean=rng.normal(size=channels), variance=rng.uniform(0.5, 2, channels)),
        layers.Rescaling(rng.normal(size=channels).tolist(), 0.1),
        lambda x: (0.3 - x) / 2,
    )(x)


def _activation(rng, x):
    prelu = layers.PReLU(keras.initializers.Constant(rng.normal()), shared_axes=[1, 2, 3])
    named = layers.Activation(_pick(rng, "linear", "relu6", "softplus", "sigmoid"))
    return _pick(rng, prelu, named, layers.LeakyReLU(0.2), layers.ReLU(1.5), keras.ops.relu)(x)


def _pooling(rng, x):
    return _pick(rng, layers.MaxPooling2D, layers.AveragePooling2D)(2, _pick(rng, 1, 2), "same")(x)


def _idle(rng, x):
    layer = _pick(rng, layers.Dropout, layers.GaussianNoise, layers.RandomZoom)(0.3)
    return layer(x, **_pick(rng, {}, {"training": False}))


def _nested(rng, x):
    inputs = keras.Input(x.shape[1:])
    inner = keras.Model(inputs, _blocks(rng, inputs, (_convolution, _scaling, _idle), 2))
    return _pick(rng, inner, keras.Sequential([inner]))(x, **_pick(rng, {}, {"training": False}))


def _unbounded(rng, x):
    return _pick(
        rng, layers.Activation("squareplus"), layers.LayerNormalization(), layers.Lambda(keras.ops.sin)
    )(x)


def _fixed_mode(rng, x):
    return layers.Dropout(0.2)(x, training=_pick(rng, True, False, None))


def _blocks(rng, x, kinds, count):
    for _ in range(count):
        x = _pick(rng, *kinds)(rng, x)
    return x


def random_model(seed, bounded=True):
    """With `bounded=False`, it also has a layer without bounds, or a fixed mode that may make it random."""
    keras.utils.set_random_seed(seed)
    rng, inputs = np.random.default_rng(seed), keras.Input(SHAPE)
    kinds = (_convolution, _residual, _scaling, _activation, _pooling, _idle, _nested)
    x = _blocks(rng, inputs, kinds, 3)
    x = _blocks(rng, x if bounded else _pick(rng, _unbounded, _fixed_mode)(rng, x), kinds, 2)
    x = layers.Dropout(0.3)(_pick(rng, layers.Flatten, layers.GlobalAveragePooling2D)()(x))
    classes, ending = _pick(rng, (3, None), (4, "softmax"), (3, "sigmoid"), (1, "sigmoid"), (1, None))
    return shaken(keras.Model(inputs, layers.Dense(classes, ending)(x)), seed)


def keras_probabilities(model, images):
    """What the model's author would take for them."""
    outputs = model(images, training=False)
    if model.layers[-1].activation is keras.activations.linear:
        outputs = keras.ops.sigmoid(outputs) if outputs.shape[1] == 1 else keras.ops.softmax(outputs)
    return np.hstack([1 - outputs, outputs]) if outputs.shape[1] == 1 else np.asarray(outputs)
