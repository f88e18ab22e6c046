import copy
import json

import keras
import numpy as np
import pytest

import roboc_keras as rk
from roboc_keras import provenance, threats
from roboc_keras.provenance import Provenance

RECORD = Provenance(
    norm="L2",
    epsilon=np.float32(0.5),
    class_names=["é", "class_name", "c"],
    temperature=2.5,
    sketch={"counts": (1, 2), "class_name": "Lambda", "config": {}},
)
IMAGES = np.random.default_rng(0).random((4, 3, 3, 1), np.float32)


def sequential(head=keras.layers.Dense):
    return keras.Sequential([keras.Input((3, 3, 1)), keras.layers.Flatten(), head(3)])


def functional():
    images = keras.Input((3, 3, 1))
    return keras.Model(images, keras.layers.GlobalAveragePooling2D()(keras.layers.Conv2D(3, 2)(images)))


@pytest.mark.parametrize("build", [sequential, functional, lambda: sequential(rk.OrthogonalDense)])
def test_a_record_survives_loading_and_saving_again(build, tmp_path):
    model = build()
    logits = model(IMAGES)
    assert provenance.of(model) is None
    provenance.attach(model, RECORD)
    for name in ("first.keras", "second.keras"):
        model.save(tmp_path / name)
        model = keras.saving.load_model(tmp_path / name)
    assert provenance.of(model) == provenance.of(copy.deepcopy(model)) == RECORD
    np.testing.assert_array_equal(model(IMAGES), logits)
    assert rk.bounds.obstacle(model) is None and provenance.of(build()) is None


def test_a_wrapper_keeps_the_record_and_a_new_head_does_not(tmp_path):
    inner = functional()
    provenance.attach(inner, RECORD)
    keras.Sequential([keras.Input((3, 3, 1)), inner, keras.layers.Softmax()]).save(tmp_path / "m.keras")
    assert provenance.of(keras.saving.load_model(tmp_path / "m.keras")) == RECORD
    assert provenance.of(keras.Sequential([keras.Input((3, 3, 1)), inner, keras.layers.Dense(3)])) is None


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"format_version": 2}, "Upgrade"),
        ({"temperature": 0}, "damaged"),
        ({"epsilon": None}, "damaged"),
        ({"norm": "l3"}, "damaged"),
        ({"input_range": 255}, "damaged"),
    ],
)
def test_a_bad_record_is_named(changes, message):
    with pytest.raises(ValueError, match=message):
        Provenance.from_json(json.dumps(json.loads(RECORD.to_json()) | changes))


def test_only_mnist_shaped_images_get_its_epsilon():
    shapes = [(28, 28, 1), (64, 64, 1), (28, 28, 3)]
    assert [threats.default_epsilon("linf", shape) for shape in shapes] == [0.3, 8 / 255, 8 / 255]
