"""Attacks and proofs run in true float32, and within the memory that they are given."""

from unittest import mock

import keras
import numpy as np
import pytest
import tensorflow as tf
from keras import layers
from tensorflow.core.protobuf import saved_model_pb2

import roboc_keras as rk
from roboc_keras import bounds, forward
from roboc_keras.attacks import base, compiled
from roboc_keras.bounds import certificates
from roboc_keras.forward import memory
from tests.graph_support import Subclassed, chain, images

tensor_float_is_on = tf.config.experimental.tensor_float_32_execution_enabled


def test_true_float32_nests_and_puts_the_setting_back():
    with pytest.raises(KeyError), forward.true_float32():
        with forward.true_float32():
            assert not tensor_float_is_on()
        assert not tensor_float_is_on()
        raise KeyError
    assert tensor_float_is_on()


def test_attacks_and_certificates_switch_tensor_float_off(monkeypatch):
    model, x, seen = chain(), images(), []

    def watched(function):
        return lambda *args: seen.append(tensor_float_is_on()) or function(*args)

    monkeypatch.setattr(certificates, "_certified", watched(certificates._certified))
    bounds.certify(model, x, [0] * 5, rk.Linf(0.1))
    compiled.CompiledClassifier(model).in_batches(watched(lambda rows: rows), {"images": x})
    assert seen == [False, False]


def test_the_presence_of_a_gpu_costs_no_certificate():
    model, x = chain(layers.Conv2D(3, 3, activation="relu")), images(40)
    question = (model, x, np.argmax(model(x), axis=1), np.geomspace(1e-4, 0.1, 40))
    expected = bounds.certified(*question).numpy()
    with mock.patch.object(tf.config, "list_physical_devices", return_value=["GPU"]):
        np.testing.assert_array_equal(bounds.certified(*question), expected)
    assert 0 < expected.sum() < 40


def with_ten_bit_factors(graph_def, kind):
    """Make every operation of this kind round its factors as TensorFloat-32 does."""
    for function in graph_def.library.function:
        for node in [node for node in function.node_def if node.op == kind]:
            for index in (0, 1):
                types = tf.float32.as_datatype_enum, tf.float16.as_datatype_enum
                for step, (source, target) in enumerate([types, types[::-1]]):
                    name = f"{node.name}_rounded_{index}_{step}"
                    cast = function.node_def.add(name=name, op="Cast", input=[node.input[index]])
                    cast.attr["SrcT"].type, cast.attr["DstT"].type = source, target
                    node.input[index] = f"{name}:y:0"


def test_a_server_with_coarse_products_proves_nothing(tmp_path):
    keras.utils.set_random_seed(0)  # Other weights may leave two logits too close to prove anything.
    model, x = chain(layers.Conv2D(3, 3, activation="relu")), images()
    file = rk.export(model, tmp_path) / "saved_model.pb"
    exported = file.read_bytes()
    for kind, expected in [("none", True), ("MatMul", False), ("Conv2D", False)]:
        saved = saved_model_pb2.SavedModel.FromString(exported)
        with_ten_bit_factors(saved.meta_graphs[0].graph_def, kind)
        file.write_bytes(saved.SerializeToString())
        serve = tf.saved_model.load(str(file.parent)).signatures["serving_certified"]
        assert serve(images=x, epsilon=tf.zeros([5]))["certified"].numpy().tolist() == [expected] * 5


def test_the_batch_shrinks_as_images_and_layers_grow():
    def network(side, filters):
        stack = [layers.Conv2D(filters, 3, padding="same"), layers.GlobalAveragePooling2D(), layers.Dense(2)]
        return keras.Sequential([keras.Input((side, side, 3)), *stack])

    large = (512, 512, 3)
    assert forward.batch_size(network(32, 64), (32, 32, 3)) == 128
    assert forward.batch_size(network(32, 64), (32, 32, 3), most=100) == 100
    sizes = [
        forward.batch_size(network(side, filters), large) for side in (512, None) for filters in (4, 256)
    ]
    assert sizes == [8, 2, 8, 2]
    assert forward.batch_size(Subclassed(), large) == 2


@pytest.mark.parametrize(("side", "expected"), [(32, 64), (224, 64), (512, 16)])
def test_large_images_leave_training_a_batch_that_batch_normalization_can_use(side, expected):
    shape = (side, side, 3)
    assert memory.training_batch_size(rk.models.wide_cnn(shape, width=64), shape, 64) == expected


def test_attacks_and_certificates_take_the_batch_that_fits(monkeypatch):
    model, x, sizes = chain(), images(), []
    monkeypatch.setattr(forward, "batch_size", lambda *_: 2)
    monkeypatch.setattr(
        base,
        "CompiledClassifier",
        lambda model, size: sizes.append(size) or compiled.CompiledClassifier(model, size),
    )
    monkeypatch.setattr(certificates, "_certified", lambda _, batch, *rest: sizes.append(len(batch)))
    rk.attacks.FGSM(rk.Linf(0.1))(model, x, [0] * 5)
    bounds.certify(model, x, [0] * 5, rk.Linf(0.1))
    assert sizes == [2, 2, 2, 2]
