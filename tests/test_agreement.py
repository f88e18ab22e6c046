"""Our execution, certificates and exports give Keras's answer, or step aside."""

import contextlib

import keras
import numpy as np
import pytest
import tensorflow as tf
from keras import layers

import roboc_keras as rk
from roboc_keras import bounds, forward
from roboc_keras.attacks.compiled import CompiledClassifier
from roboc_keras.network import graph, keras_layers
from roboc_keras.state import restored
from tests import random_models
from tests.graph_support import SHAPE, chain, images, shaken
from tests.random_models import keras_probabilities, random_model

X = images(8)
BALL = rk.Linf(0.01)


def served(model, folder, **options):
    return tf.saved_model.load(str(rk.export(model, folder, **options))).signatures


def predicted(model, x=X):
    return np.argmax(model(x, training=False), axis=1)


@pytest.mark.parametrize("seed", range(16))
def test_random_models_run_as_in_keras_in_every_mode(seed):
    model, x = random_model(seed, bounded=seed < 4), images(shape=random_models.SHAPE)
    for training in (False, True):
        results = []
        for run in (lambda x: model(x, training=training), forward.forward(model, training=training)):  # noqa: B023
            with restored(model.variables):  # So both draw the same noise.
                results.append([np.asarray(run(x)), *model.get_weights()])
        for ours, theirs in zip(*results, strict=True):
            np.testing.assert_allclose(ours, theirs, atol=2e-4)


@pytest.mark.parametrize("seed", range(100, 110))
def test_keras_keeps_the_class_throughout_each_certified_ball_of_a_random_model(seed):
    model, x, rng = random_model(seed), images(12, seed, random_models.SHAPE), np.random.default_rng(seed)
    labels = keras_probabilities(model, x).argmax(axis=1)
    assert forward.agrees(rk.adapt(model), x)
    epsilon = np.geomspace(1e-6, 0.5, 12, dtype="float32")
    proved = bounds.certified(model, x, labels, epsilon).numpy()
    assert proved.any()
    corners = np.clip(x + epsilon[:, None, None, None] * rng.choice([-1, 1], (20, *x.shape)), 0, 1)
    classes = keras_probabilities(model, np.float32(corners).reshape(-1, *x.shape[1:])).argmax(axis=1)
    assert (classes.reshape(20, 12) == labels)[:, proved].all()
    assert not np.any(bounds.certified(model, x, (labels + 1) % 2, epsilon).numpy() & (labels < 2))


@pytest.mark.parametrize("seed", range(200, 203))
def test_the_export_of_a_random_model_gives_the_probabilities_of_keras(seed, tmp_path):
    model, x = random_model(seed), images(shape=random_models.SHAPE)
    outputs = served(model, tmp_path)["serving_certified"](images=x, epsilon=tf.fill([5], 1e-6))
    expected = keras_probabilities(model, x)
    np.testing.assert_allclose(outputs["probabilities"], expected, atol=1e-5)
    assert outputs["classes"].numpy().astype(int).tolist() == expected.argmax(axis=1).tolist()
    assert outputs["certified"].numpy().any()


def after_a_fixed_mode(layer):
    inputs = keras.Input(SHAPE)
    return shaken(keras.Model(inputs, layers.Dense(3)(layer(chain()(inputs, training=True)))))


def test_dropout_after_a_fixed_mode_is_random_so_it_is_attacked_and_served_but_not_certified(tmp_path):
    model = after_a_fixed_mode(layers.Dropout(0.5))
    assert "training mode" in bounds.obstacle(model)
    assert forward.agrees(model, X)
    assert BALL.contains(X, rk.attacks.PGD(BALL, 2)(model, X, predicted(model))).numpy().all()
    assert not np.allclose(CompiledClassifier(model).logits(X), CompiledClassifier(model).logits(X))
    assert list(served(model, tmp_path)) == ["serving_default"]


@pytest.mark.parametrize(
    "noise",
    [
        lambda x: x + tf.random.normal(tf.shape(x)),
        lambda x: x * tf.cast(tf.random.uniform([]) < 0.5, tf.float32),
    ],
)
def test_randomness_that_no_seed_controls_is_not_taken_for_dependence_on_the_batch(noise):
    model = chain(layers.Lambda(noise))
    for _ in range(5):
        forward.agrees(model, X)
    assert BALL.contains(X, rk.attacks.FGSM(BALL)(model, X, predicted(model))).numpy().all()


class AlwaysTraining(keras.Model):
    def __init__(self):
        super().__init__()
        self.inner = chain(layers.BatchNormalization())

    def call(self, x):
        return self.inner(x, training=True)


@pytest.mark.parametrize(
    "build",
    [
        lambda: after_a_fixed_mode(layers.BatchNormalization()),
        lambda: after_a_fixed_mode(layers.BatchNormalization(momentum=1.0)),
        lambda: chain(layers.Lambda(lambda x: x / tf.reduce_max(x)), head=layers.Dense(3, "softmax")),
        lambda: chain(
            layers.Lambda(lambda x: x - tf.reduce_mean(x, 0) + 0.01 * tf.random.normal(tf.shape(x)))
        ),
        AlwaysTraining,
    ],
)
def test_a_model_that_depends_on_its_batch_is_refused_and_left_as_it_was(build, tmp_path):
    model, labels = build(), np.zeros(len(X))
    model(X)
    before = model.get_weights()
    for use in (
        lambda: forward.agrees(model, X[:1]),
        lambda: rk.attacks.FGSM(BALL)(model, X, labels),
        lambda: rk.export(model, tmp_path),
    ):
        with pytest.raises(ValueError, match="depends on the other images"):
            use()
    with pytest.raises(ValueError):
        bounds.certify(model, X, labels, BALL)
    np.testing.assert_equal(model.get_weights(), before)


@pytest.fixture
def misread(monkeypatch):
    """A model one of whose layers does something else in Keras than we believe."""
    monkeypatch.setattr(layers.Dropout, "call", lambda self, inputs, training=False: -inputs)
    return shaken(chain(layers.Conv2D(2, 3), layers.Dropout(0.5)))


@pytest.mark.parametrize("first", ["agrees", "attack", "certify", "certified", "graph", "export"])
def test_whatever_meets_a_mismatch_first_everything_then_calls_the_model(misread, first, tmp_path):
    model, labels = misread, predicted(misread)
    assert bounds.obstacle(model) is None
    proofs = {
        "certify": lambda: bounds.certify(model, X, labels, BALL),
        "certified": lambda: bounds.certified(model, X, labels, 0.0),
        "graph": lambda: tf.function(lambda x: bounds.certified(model, x, labels, 0.0), autograph=False)(X),
    }
    if first == "agrees":
        assert not forward.agrees(model, X)
    elif first == "attack":
        assert (predicted(model, rk.attacks.FGSM(rk.Linf(0.5))(model, X, labels)) != labels).all()
    elif first == "export":
        signatures = served(model, tmp_path)
        assert "serving_certified" not in signatures
        np.testing.assert_allclose(signatures["serving_default"](images=X)["logits"], model(X), atol=1e-5)
    else:
        with pytest.raises(ValueError, match="differed from ours"):
            proofs[first]()
    assert "differed from ours" in bounds.obstacle(model)
    np.testing.assert_allclose(forward.logits(model)(X), model(X), atol=1e-5)
    np.testing.assert_allclose(forward.forward(rk.encoder(model))(X), rk.encoder(model)(X), atol=1e-5)


@pytest.mark.parametrize("dtype", ["float32", "mixed_float16"])
def test_attacks_see_new_normalization_statistics(dtype, tmp_path):
    def adapted_to(data):
        model = chain(layers.Normalization(dtype=dtype))
        model.layers[0].adapt(data)
        return model

    model = adapted_to(X)
    adapted_to(0.2 * X).save_weights(tmp_path / "other.weights.h5")
    CompiledClassifier(model).logits(X)
    traced = tf.function(forward.logits(model), autograph=False).get_concrete_function(X)
    model.load_weights(tmp_path / "other.weights.h5")
    np.testing.assert_allclose(CompiledClassifier(model).logits(X), model(X), atol=0.05)
    if dtype == "float32":
        np.testing.assert_allclose(traced(tf.constant(X)), model(X), atol=1e-4)


def test_attacks_see_a_changed_setting_of_a_layer():
    model = chain(layers.Rescaling(1.0))
    labels, attack = predicted(model), rk.attacks.FGSM(BALL, loss="margin")
    attack(model, X, labels)
    model.layers[0].scale = -1.0
    attack(model, X, labels)
    np.testing.assert_allclose(CompiledClassifier(model).logits(X), model(X), atol=1e-5)
    assert not graph.is_misread(model)


def test_layers_that_are_idle_at_inference_keep_the_certificates():
    arguments = {"RandomZoom": [0.2], "RandomRotation": [0.2], "RandomTranslation": [0.2, 0.2]}
    arguments |= {"RandomColorDegeneration": [0.2], "RandomPosterization": [4], "RandomShear": [0.2]}
    names = ("Dropout", "Noise", "Brightness", "Contrast", "Hue", "Saturation", "Sharpness")
    idle = [
        kind(*arguments.get(kind.__name__, [0.2] if any(name in kind.__name__ for name in names) else []))
        for kind in (getattr(layers, name) for name in keras_layers.IDLE_AT_INFERENCE)
        if kind is not layers.SpatialDropout1D
    ]
    stack = [*idle, layers.Activation("linear"), layers.ActivityRegularization(0.1)]
    model = chain(*stack, head=layers.Dense(3, activity_regularizer="l2"), shape=(8, 8, 3))
    x = images(shape=(8, 8, 3))
    assert bounds.certify(model, x, predicted(model, x), rk.Linf(1e-5)).all()


@contextlib.contextmanager
def global_settings(policy, data_format):
    keras.config.set_dtype_policy(policy), keras.config.set_image_data_format(data_format)
    try:
        yield
    finally:
        keras.config.set_dtype_policy("float32"), keras.config.set_image_data_format("channels_last")


def test_keras_s_global_settings_do_not_reach_a_model_that_exists(tmp_path):
    model = chain(layers.Conv2D(40, 1, activation="relu"), layers.MaxPooling2D())
    model.layers[0].bias.assign(np.where(np.arange(40) < 30, -9.0, 0.5))
    backbone = keras.Sequential([keras.Input((6, 6, 3)), layers.Conv2D(5, 3)])
    flat, x = chain(shape=(108,)), images(shape=(6, 6, 3))
    expected = rk.adapt(flat, preprocess="imagenet")(x)
    with global_settings("mixed_bfloat16", "channels_first"):
        assert bounds.without_dead_units(model, SHAPE).layers[0].filters == 10
        signatures = served(model, tmp_path)
        np.testing.assert_allclose(signatures["serving_default"](images=X)["logits"], model(X), atol=1e-5)
        assert "serving_certified" in signatures
        classifier = rk.adapt(flat, preprocess="imagenet")
        np.testing.assert_allclose(classifier(x), expected, atol=1e-6)
        assert bounds.certify(classifier, x, np.argmax(expected, axis=1), rk.Linf(1e-6)).all()
        assert rk.with_orthogonal_head(backbone, 2).get_layer("projection").kernel.shape[0] == 5
