import os
import subprocess
import sys
from pathlib import Path

import keras
import numpy as np
import pytest
from keras import applications, layers

import roboc_keras as rk
from benchmarks.swap import fine_tuned_accuracies
from roboc_keras.heads import class_names, encoder, head, with_orthogonal_head
from roboc_keras.layers import NamedDense, OrthogonalDense
from tests.head_support import policy, random

IMAGES = random(4, 6, 6, 3)


def network(*tail, name=None):
    """ReLU features and then `tail`, with no weight left at its initial value."""
    images = keras.Input((6, 6, 3))
    outputs = layers.ReLU()(layers.BatchNormalization()(layers.Conv2D(12, 3, name="stem")(images)))
    for step in tail:
        outputs = step(outputs)
    model = keras.Model(images, outputs, name=name)
    for seed, weight in enumerate(model.weights):
        weight.assign(random(*weight.shape, seed=seed) - (0 if "variance" in weight.name else 0.45))
    return model


def pool(**options):
    return layers.GlobalAveragePooling2D(**options)


def ordinary(classes=5, **options):
    return network(pool(), layers.Dense(classes), **options)


def nested():
    top = keras.Sequential([pool(), layers.Dense(7, "relu"), layers.Dense(5)])
    return keras.Sequential([keras.Input((6, 6, 3)), network(), top, keras.Sequential([layers.Softmax()])])


class Block(keras.Model):
    def __init__(self, units):
        super().__init__()
        self.dense = layers.Dense(units, "relu")

    def call(self, features):
        return self.dense(features)


class ConfiguredBlock(Block):
    def get_config(self):
        return {"units": self.dense.units}


PROBABILITY_MODELS = {
    "subclassed block": lambda: network(pool(), ConfiguredBlock(7), layers.Dense(5, "softmax")),
    "softmax in Dense": lambda: network(layers.Flatten(), layers.Dense(5, "softmax")),
    "Softmax layer": lambda: network(pool(), layers.Dense(5, use_bias=False), layers.Softmax()),
    "Activation": lambda: network(pool(), layers.Dense(5), layers.Activation("softmax")),
    "operation": lambda: network(pool(), layers.Dense(5), keras.ops.softmax),
    "MobileNet": lambda: network(
        pool(keepdims=True), layers.Dropout(0.1), layers.Conv2D(5, 1), layers.Reshape((5,)), layers.Softmax()
    ),
    "pooling last": lambda: network(layers.Conv2D(5, 1), pool(), layers.Softmax()),
    "Lambda": lambda: network(pool(), layers.Lambda(lambda x: x * 2), layers.Dense(5, "softmax")),
    "Normalization": lambda: network(pool(), adapted(), layers.Dense(5, "softmax")),
    "more classes than features": lambda: network(pool(), layers.Dense(30, "softmax")),
    "nested": nested,
}


def adapted():
    layer = layers.Normalization()
    layer.adapt(random(9, 12))
    return layer


@pytest.mark.parametrize("kind", PROBABILITY_MODELS)
def test_a_swapped_model_starts_with_the_same_probabilities(kind):
    model = PROBABILITY_MODELS[kind]()
    if kind == "Normalization":
        model.layers[-2].finalize_state()
    classifier = with_orthogonal_head(model)
    assert isinstance(classifier.layers[-1], OrthogonalDense)
    np.testing.assert_allclose(keras.ops.softmax(classifier(IMAGES)), model(IMAGES), atol=1e-5)


def test_a_lone_sigmoid_becomes_two_classes():
    model = network(pool(), layers.Dense(1, "sigmoid"))
    probabilities = keras.ops.softmax(with_orthogonal_head(model)(IMAGES))
    np.testing.assert_allclose(probabilities[:, 1:], model(IMAGES), atol=1e-5)


def test_swapping_twice_keeps_logits_and_names():
    model = network(pool(), NamedDense(2, ["cat", "dog"]))
    twice = with_orthogonal_head(with_orthogonal_head(model, preprocess=(0, 1)), preprocess=(0, 1), scale=3)
    assert (class_names(twice), head(twice).scale) == (("cat", "dog"), 3)
    np.testing.assert_allclose(twice(IMAGES), model(IMAGES), atol=1e-5)


def test_training_the_swapped_model_leaves_the_original_alone(tmp_path):
    model = nested()
    before = model(IMAGES)
    classifier = with_orthogonal_head(model)
    features = encoder(classifier)
    features.compile("adam", rk.CompactnessLoss(head(classifier)))
    features.fit(IMAGES, np.arange(4), verbose=0)
    classifier.trainable = False
    assert not np.allclose(keras.ops.softmax(classifier(IMAGES)), before)
    assert all(layer.trainable for layer in model._flatten_layers() if layer.weights)
    model.save(tmp_path / "original.keras")
    np.testing.assert_array_equal(keras.saving.load_model(tmp_path / "original.keras")(IMAGES), before)


def test_frozen_layers_and_fixed_modes_carry_over():
    base = network()
    base.get_layer("stem").trainable = False
    images = keras.Input((6, 6, 3))
    model = keras.Model(images, layers.Dense(5)(pool()(base(images, training=False))))
    classifier = with_orthogonal_head(model)
    assert len(classifier.trainable_weights) == len(model.trainable_weights) == 4
    np.testing.assert_allclose(classifier(IMAGES, training=True), model(IMAGES), atol=1e-5)


def test_new_classes_keep_the_other_weights():
    model = network(pool(), NamedDense(2, ["cat", "dog"]))
    classifier = with_orthogonal_head(model, 40, width=16)
    assert (head(classifier).kernel.shape, class_names(classifier)) == ((16, 40), None)
    np.testing.assert_array_equal(classifier.get_layer("stem").kernel, model.get_layer("stem").kernel)
    assert class_names(with_orthogonal_head(model, class_names=["x", "y", "z"])) == ("x", "y", "z")


def test_a_narrow_width_fits_the_old_logits_by_least_squares():
    model = ordinary(20)
    classifier = with_orthogonal_head(model, width=16)
    residual = (classifier(IMAGES) - model(IMAGES)).numpy()
    np.testing.assert_allclose(residual @ head(classifier).kernel.numpy().T, 0, atol=1e-4)


@pytest.mark.parametrize("tail", [lambda: (), lambda: (pool(),), lambda: (pool(), layers.Dense(9, "relu"))])
def test_a_backbone_gains_a_head(tail):
    backbone = network(*tail())
    classifier = with_orthogonal_head(backbone, classes=3)
    assert classifier(IMAGES).shape == (4, 3)
    assert len(classifier.weights) == len(backbone.weights) + 3


def test_mixed_precision_gives_float32_logits():
    with policy("mixed_bfloat16"):
        model = network(pool(), layers.Dense(5), layers.Activation("linear", dtype="float32"))
        logits = with_orthogonal_head(model, preprocess=(0, 1))(IMAGES)
    assert logits.dtype == "float32"
    np.testing.assert_allclose(logits, model(IMAGES), atol=0.05)


@pytest.mark.parametrize("family", ["resnet50", "mobilenet_v2", "efficientnet", "convnext", "densenet"])
def test_each_applications_preprocessing_is_reproduced(family):
    model, preprocess = ordinary(), getattr(applications, family).preprocess_input
    classifier = with_orthogonal_head(model, preprocess=preprocess)
    np.testing.assert_allclose(classifier(IMAGES), model(preprocess(255 * IMAGES)), rtol=1e-4, atol=1e-3)


def test_a_range_is_enough():
    model = ordinary()
    logits = with_orthogonal_head(model, preprocess=(-1, 1))(IMAGES)
    np.testing.assert_allclose(logits, model(2 * IMAGES - 1), atol=1e-5)


def test_an_application_with_no_conversion_warns():
    with pytest.warns(UserWarning, match="preprocess_input"):
        with_orthogonal_head(ordinary(name="resnet50"))


@pytest.mark.parametrize(
    ("model", "options", "message"),
    [
        (ordinary, {"preprocess": np.sqrt}, "only scale, shift"),
        (ordinary, {"preprocess": (1, 0)}, "must be a range"),
        (ordinary, {"preprocess": "torch"}, "must be a range"),
        (ordinary, {"classes": 3, "class_names": ["a"]}, "1 class names for 3"),
        (lambda: network(pool(), Block(7), layers.Dense(5)), {}, "Give Block a `get_config`"),
        (network, {}, "number of `classes`"),
        (lambda: network(pool(), layers.Softmax(), layers.Flatten()), {"classes": 3}, "does not end in"),
        (lambda: keras.Sequential([layers.Dense(3)]), {}, "with an Input"),
        (keras.Model, {}, "subclassed"),
        (lambda: "model.keras", {}, "Expected a Keras model"),
    ],
)
def test_what_cannot_be_swapped_is_refused(model, options, message):
    with pytest.raises(ValueError, match=message):
        with_orthogonal_head(model(), **options)


def test_a_swapped_model_fine_tunes_to_the_accuracy_of_its_original_head():
    accuracies = fine_tuned_accuracies(rk.data.load("fashion_mnist_sample"), epochs=3, more_epochs=3)
    assert accuracies["swapped, before fine-tuning"] == pytest.approx(accuracies["original"], abs=0.002)
    assert accuracies["original"] > 0.7
    assert accuracies["swapped, fine-tuned"] > accuracies["original"] - 0.015  # About one standard error.


APPLICATIONS = {
    "ResNet50": applications.resnet50,
    "MobileNetV2": applications.mobilenet_v2,
    "MobileNetV3Small": applications.mobilenet_v3,
    "EfficientNetB0": applications.efficientnet,
    "ConvNeXtTiny": applications.convnext,
}
RELOAD = """
import sys, keras, numpy
from roboc_keras import OrthogonalDense
model = keras.saving.load_model(sys.argv[1] + "/model.keras", safe_mode=True)
model.trainable = True
assert isinstance(model.layers[-1], OrthogonalDense) and not model.layers[-1].trainable_weights
numpy.save(sys.argv[1] + "/logits.npy", model(numpy.load(sys.argv[1] + "/images.npy")))
"""


def logits_in_a_fresh_process(classifier, images, folder):
    classifier.save(folder / "model.keras")
    np.save(folder / "images.npy", images)
    subprocess.run([sys.executable, "-c", RELOAD, folder], check=True, cwd=Path(__file__).parents[1])
    return np.load(folder / "logits.npy")


def test_a_swapped_model_reloads_in_safe_mode_in_a_fresh_process(tmp_path):
    classifier = with_orthogonal_head(nested(), preprocess=applications.resnet50.preprocess_input)
    reloaded = logits_in_a_fresh_process(classifier, IMAGES, tmp_path)
    np.testing.assert_allclose(reloaded, classifier(IMAGES), rtol=1e-4, atol=1e-4)


@pytest.mark.skipif(
    not os.environ.get("ROBOC_SLOW_TESTS"), reason="builds big networks; set ROBOC_SLOW_TESTS"
)
@pytest.mark.parametrize("name", APPLICATIONS)
def test_keras_applications(name, tmp_path):
    images, preprocess = random(4, 32, 32, 3), APPLICATIONS[name].preprocess_input
    model = getattr(applications, name)(weights=None, input_shape=(32, 32, 3), classes=10)
    # Untrained, some of these shrink every image to zero; statistics of a real batch prevent that.
    for layer in model.layers:
        if isinstance(layer, layers.BatchNormalization):
            layer.momentum = 0.0
    model(preprocess(255 * random(16, 32, 32, 3, seed=1)), training=True)
    expected = model(preprocess(255 * images))
    assert np.ptp(expected, axis=0).max() > 0.01
    classifier = with_orthogonal_head(model, preprocess=preprocess)
    logits = logits_in_a_fresh_process(classifier, images, tmp_path)
    np.testing.assert_allclose(keras.ops.softmax(logits), expected, atol=2e-3)
