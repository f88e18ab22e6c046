import keras
import numpy as np
import pytest
import tensorflow as tf
from keras import layers

from roboc_keras.network import graph
from tests.graph_support import SHAPE, built, chain, images


def test_nested_models_are_opened_and_a_shared_layer_is_listed_for_each_use():
    kinds = [type(call.layer).__name__ for call in graph.calls(built("nested"))]
    assert kinds == [
        *("Rescaling", "Conv2D", "Dropout", "BatchNormalization", "Activation", "Conv2D", "Dropout"),
        *("Identity", "Flatten", "Dense"),
    ]


@pytest.mark.parametrize("name", ["residual", "branching", "nested"])
def test_making_the_calls_in_order_gives_the_models_output(name):
    values = [tf.constant(images())]
    for call in graph.calls(built(name)):
        values.append(call(*(values[number] for number in call.inputs), training=False))
    np.testing.assert_array_equal(values[-1], built(name)(images()))


@pytest.mark.parametrize("name", ["subclassed", "split", "masked"])
def test_a_model_that_is_more_than_its_calls_stays_whole(name):
    assert [call.layer for call in graph.calls(built(name))] == [built(name)]


def test_a_mode_fixed_on_a_nested_model_reaches_its_layers_and_all_later_ones():
    inputs = keras.Input(SHAPE)
    x = chain(layers.Dropout(0.5))(inputs, training=False)
    calls = graph.calls(keras.Model(inputs, layers.Dropout(0.5)(x)))
    assert [call.mode(training=True) for call in calls] == [False] * 4


def test_inputs_gain_or_lose_a_last_axis_as_in_keras_and_other_shapes_are_refused():
    assert graph.as_input(chain(shape=(4, 3)), tf.zeros((2, 4, 3, 1))).shape == (2, 4, 3)
    assert graph.as_input(chain(shape=(4, 3, 1)), tf.zeros((2, 4, 3))).shape == (2, 4, 3, 1)
    with pytest.raises(ValueError, match=r"\(4, 3, 1\), not \(3, 4, 1\)"):
        graph.as_input(chain(shape=(4, 3, 1)), tf.zeros((2, 3, 4, 1)))
