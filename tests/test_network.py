"""The importer gives plain data that describes the model, and every interpreter knows its share of it."""

import keras
import numpy as np
import pytest
import tensorflow as tf
from keras import layers

from roboc_keras import bounds, forward, network
from roboc_keras.balls import Linf
from roboc_keras.bounds import intervals, rounding
from roboc_keras.forward import execution, rewrites
from roboc_keras.network import operations as ops
from tests.graph_support import BOUNDED, SHAPE, built, chain, images, shaken

FIRST = {"data_format": "channels_first"}
OPERATIONS = [
    kind
    for kind in vars(ops).values()
    if isinstance(kind, type) and issubclass(kind, ops.Operation)
    if not any(other.__module__ == ops.__name__ for other in kind.__subclasses__())
]


def channels_first_everywhere():
    body = [layers.ZeroPadding2D(((1, 0), (0, 2)), **FIRST), layers.SeparableConv2D(4, 2, **FIRST)]
    body += [layers.ELU(0.5), layers.MaxPooling2D(2, 1, **FIRST), layers.UpSampling2D((1, 3), **FIRST)]
    body += [layers.Cropping2D(((0, 1), (2, 0)), **FIRST), layers.AveragePooling2D(2, 1, "same", **FIRST)]
    return chain(*body, layers.Flatten(**FIRST))


def signals():
    body = [layers.Reshape((-1, 4)), layers.ZeroPadding1D((2, 1)), layers.Conv1D(6, 3, 2, activation="relu6")]
    body += [layers.Cropping1D((0, 1)), layers.MaxPooling1D(2, 1), layers.AveragePooling1D(2, 1, **FIRST)]
    return chain(
        *body, layers.Activation("leaky_relu"), layers.GlobalAveragePooling1D(keepdims=True, **FIRST)
    )


def sum_of_unequal_ranks():
    inputs = keras.Input(SHAPE)
    x = layers.Add()([layers.GlobalMaxPooling2D()(inputs), inputs, inputs])
    return keras.Model(inputs, layers.Dense(3)(layers.Flatten()(0.5 * (2 + x))))


def assert_shapes_are_true(steps, x):
    values = [tf.constant(x)]
    for step in steps:
        values.append(execution.apply(step.operation, *(values[number] for number in step.inputs)))
        assert tuple(values[-1].shape[1:]) == step.shape, step.source


@pytest.mark.parametrize("name", BOUNDED)
def test_steps_hold_no_code_and_know_their_shapes_even_after_rewriting(name):
    steps = network.read(built(name))
    assert not any(callable(value) for step in steps for value in vars(step.operation).values())
    assert_shapes_are_true(steps, images())
    assert_shapes_are_true(rewrites.optimised(steps, "float32"), images())


@pytest.mark.parametrize("build", [channels_first_everywhere, signals, sum_of_unequal_ranks])
def test_rare_layouts_run_as_in_keras_and_have_bounds(build):
    model, x = shaken(build()), images()
    assert_shapes_are_true(network.read(model), x)
    np.testing.assert_allclose(tf.function(forward.forward(model))(x), model(x), atol=1e-4)
    assert bounds.certify(model, x, np.argmax(model(x), axis=1), Linf(1e-6)).all()


@pytest.mark.parametrize("shape", [(6,), (6, 2)])
def test_inputs_need_not_be_images(shape):
    model = chain(layers.Dense(8, "relu"), shape=shape)
    model.layers[0].bias.assign(np.resize([-1e3, 1.0], 8))
    x, pruned = images(shape=shape), bounds.without_dead_units(model, shape)
    assert pruned.layers[0].units == 4
    np.testing.assert_allclose(forward.logits(pruned)(x), model(x), atol=1e-5)
    assert np.all(bounds.certified(model, x, np.argmax(model(x), axis=1), 1e-6))


def test_free_sizes_are_settled_by_the_images():
    stack = [layers.Conv2D(3, 3), layers.Reshape((-1, 3)), layers.GlobalMaxPooling1D()]
    model = keras.Sequential([keras.Input((None, None, 2)), *stack])
    assert [step.shape for step in network.read(model)] == [(None, None, 3), (None, 3), (3,)]
    run = tf.function(forward.forward(model), [tf.TensorSpec((None, None, None, 2))], autograph=False)
    np.testing.assert_allclose(run(images()), model(images()), atol=1e-5)


@pytest.mark.parametrize(
    ("layer", "expected"),
    [
        (layers.Activation("relu"), ops.Relu()),
        (layers.ReLU(), ops.Relu()),
        (keras.ops.relu, ops.Relu()),
        (layers.Activation("relu6"), ops.Relu(max_value=6)),
        (layers.LeakyReLU(0.1), ops.Relu(negative_slope=0.1)),
        (layers.Activation("swish"), ops.SelfGated("silu")),
        (layers.Activation("gelu"), ops.SelfGated("gelu")),
        (layers.MaxPooling2D(3, 2, "same"), ops.MaxPool((3, 3), (2, 2), "same", "channels_last")),
    ],
)
def test_an_operation_is_the_same_however_the_model_spells_it(layer, expected):
    inputs = keras.Input(SHAPE)
    assert [step.operation for step in network.read(keras.Model(inputs, layer(inputs)))] == [expected]


def test_a_join_along_the_batch_is_left_to_keras():
    inputs = keras.Input(SHAPE)
    [step] = network.read(keras.Model(inputs, layers.Concatenate(axis=0)([inputs, inputs])))
    assert isinstance(step.operation, ops.Opaque)


def test_every_operation_runs_and_every_interval_has_its_rounding():
    def covered(rules):
        return {kind for kind in OPERATIONS if set(kind.__mro__) & set(rules)}

    assert covered(execution.RULES) == set(OPERATIONS)
    assert covered(intervals.RULES) == covered(rounding.RULES)
    assert set(OPERATIONS) - covered(intervals.RULES) == {
        ops.BatchNorm,
        ops.Opaque,
        ops.Softmax,
    }


def test_wide_convolutions_go_by_winograd():
    model = chain(*(layers.Conv2D(96, 3, padding="same") for _ in range(2)), shape=(8, 8, 2))
    steps = rewrites.with_winograd(network.read(model))
    assert [type(step.operation) for step in steps[:2]] == [ops.Conv, execution.WinogradConv]
    x = images(2, shape=(8, 8, 2))
    np.testing.assert_allclose(execution.execute(steps, x), model(x), atol=1e-4)
