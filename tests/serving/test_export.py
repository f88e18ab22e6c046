import os
import subprocess
import sys
from pathlib import Path

import keras
import numpy as np
import pytest
import tensorflow as tf
from keras import layers
from tensorflow.core.protobuf import saved_model_pb2

import roboc_keras as rk
from roboc_keras.serving import versions
from tests.data.support import encoded, noise

NAMES = ("cat", "crème brûlée", "T-shirt/top")
LEVELS = noise(9, 6, 6, 1)
IMAGES = rk.data.as_pixels(LEVELS)


@pytest.fixture(scope="module")
def classifier():
    keras.utils.set_random_seed(0)
    normalisation = layers.BatchNormalization(moving_mean_initializer="random_normal")
    body = [layers.Conv2D(4, 3), normalisation, layers.ReLU(), layers.Dropout(0.5), layers.Flatten()]
    return keras.Sequential(
        [keras.Input((6, 6, 1)), *body, layers.Dense(8), rk.OrthogonalDense(3, class_names=NAMES)]
    )


@pytest.fixture(scope="module")
def version(classifier, tmp_path_factory):
    return rk.export(classifier, tmp_path_factory.mktemp("serving") / "pets")


@pytest.fixture(scope="module")
def loaded(version):
    return tf.saved_model.load(str(version))


def tiny(activation=None, shape=(2, 2, 2)):
    """Two channels leave out the bytes signature, which keeps the export quick."""
    return keras.Sequential(
        [keras.Input(shape), layers.GlobalAveragePooling2D(), layers.Dense(3, activation=activation)]
    )


@pytest.mark.parametrize("count", [1, 9])
def test_the_default_signature_matches_the_model_in_inference_mode(classifier, loaded, count):
    outputs = loaded.signatures["serving_default"](images=IMAGES[:count])
    expected = classifier(IMAGES[:count], training=False).numpy()
    assert outputs.keys() == {"logits", "probabilities", "classes"}
    np.testing.assert_allclose(outputs["logits"], expected, atol=1e-4)
    np.testing.assert_allclose(outputs["probabilities"], tf.nn.softmax(expected), atol=1e-4)
    assert [name.decode() for name in outputs["classes"].numpy()] == [NAMES[k] for k in expected.argmax(1)]
    assert tuple(name.decode() for name in loaded.class_names.numpy()) == NAMES


def test_the_loaded_default_signature_is_differentiable(classifier, loaded):
    images = tf.constant(IMAGES)
    with tf.GradientTape(persistent=True) as tape:
        tape.watch(images)
        served = loaded.signatures["serving_default"](images=images)["logits"][:, 0]
        direct = classifier(images)[:, 0]
    np.testing.assert_allclose(tape.gradient(served, images), tape.gradient(direct, images), atol=1e-4)


def test_files_give_the_same_logits_as_their_pixels(loaded):
    files = tf.constant([encoded(image[..., 0]) for image in LEVELS])
    np.testing.assert_allclose(
        loaded.signatures["serving_bytes"](image_bytes=files)["logits"],
        loaded.signatures["serving_default"](images=IMAGES)["logits"],
        atol=1e-5,
    )


def test_certificates_match_the_library_and_need_a_proper_ball(classifier, loaded):
    def certified(images, epsilon):
        outputs = loaded.signatures["serving_certified"](images=images, epsilon=np.float32(epsilon))
        return outputs["certified"].numpy()

    predicted = classifier(IMAGES).numpy().argmax(1)
    counts = []
    for epsilon in (1e-5, 0.02, 1.0):
        expected = rk.bounds.certify(classifier, IMAGES, predicted, rk.Linf(epsilon))
        np.testing.assert_array_equal(certified(IMAGES, epsilon), expected)
        counts.append(expected.sum())
    assert (counts[0], counts[-1]) == (9, 0)
    assert certified(IMAGES[:2], [1.0, 1e-5]).tolist() == [False, True]
    for images, epsilon in ((IMAGES, -0.1), (IMAGES, np.nan), (IMAGES * 255, 1e-5), (IMAGES * np.nan, 0)):
        assert not certified(images, epsilon).any()


def test_every_signature_answers_in_a_session_as_a_server_would_run_it(classifier, version):
    feeds = {"images": IMAGES[:1], "image_bytes": [encoded(LEVELS[0, ..., 0])], "epsilon": 0.0}
    expected = classifier(IMAGES[:1])
    with tf.compat.v1.Session(graph=tf.Graph()) as session:
        signatures = tf.compat.v1.saved_model.load(session, ["serve"], str(version)).signature_def
        for name in ("serving_default", "serving_bytes", "serving_certified"):
            inputs, logits = signatures[name].inputs, signatures[name].outputs["logits"]
            assert [dim.size for dim in logits.tensor_shape.dim] == [-1, 3]
            answer = session.run(logits.name, {tensor.name: feeds[key] for key, tensor in inputs.items()})
            np.testing.assert_allclose(answer, expected, atol=1e-4)


def test_saved_model_cli_runs_it_without_this_package(classifier, version, tmp_path):
    np.save(tmp_path / "images.npy", IMAGES)
    command = [sys.executable, "-m", "tensorflow.python.tools.saved_model_cli", "run", "--dir", str(version)]
    command += [
        "--tag_set=serve",
        "--signature_def=serving_default",
        "--inputs=images=images.npy",
        "--outdir=.",
    ]
    environment = os.environ | {"PYTHONUTF8": "1"}
    subprocess.run(command, cwd=tmp_path, env=environment, check=True, capture_output=True)
    np.testing.assert_allclose(np.load(tmp_path / "logits.npy"), classifier(IMAGES), atol=1e-4)


def test_versions_count_up_silently_with_the_weights_of_the_moment(tmp_path, capfd):
    model, images = tiny(), np.ones((1, 2, 2, 2), np.float32)
    assert rk.export(model, tmp_path) == tmp_path / "1"
    (tmp_path / "9").mkdir(), (tmp_path / "notes").mkdir()
    model.set_weights([weight + 1 for weight in model.get_weights()])
    assert rk.export(model, str(tmp_path)) == tmp_path / "10"
    assert capfd.readouterr() == ("", "")
    assert {path.name for path in tmp_path.iterdir()} == {"1", "9", "10", "notes"}
    assert (tmp_path / "10").stat().st_mode == (tmp_path / "9").stat().st_mode
    outputs = tf.saved_model.load(str(tmp_path / "10")).signatures["serving_default"](images=images)
    np.testing.assert_allclose(outputs["logits"], model(images), atol=1e-5)
    with pytest.raises(ValueError, match="is a SavedModel itself"):
        rk.export(model, tmp_path / "1")


def test_a_failed_export_leaves_no_version(tmp_path, monkeypatch):
    def fail_halfway(_, folder, **__):
        Path(folder).mkdir()
        assert not any(path.name.isdecimal() for path in tmp_path.iterdir())
        raise OSError("disk full")

    monkeypatch.setattr(tf.saved_model, "save", fail_halfway)
    with pytest.raises(OSError, match="disk full"):
        rk.export(tiny(), tmp_path)
    assert list(tmp_path.iterdir()) == []


def test_a_number_taken_meanwhile_is_not_overwritten(tmp_path, monkeypatch):
    (tmp_path / "written").mkdir()
    rename = Path.rename

    def after_a_rival(path, target):
        (tmp_path / "1/variables").mkdir(parents=True, exist_ok=True)
        return rename(path, target)

    monkeypatch.setattr(Path, "rename", after_a_rival)
    assert versions._publish(tmp_path / "written", tmp_path) == tmp_path / "2"


def test_a_softmax_model_of_free_size_serves_true_logits_and_numbered_classes(tmp_path):
    model = tiny("softmax", shape=(None, None, 1))
    loaded = tf.saved_model.load(str(rk.export(model, tmp_path)))
    assert "serving_bytes" not in loaded.signatures
    outputs = loaded.signatures["serving_default"](images=IMAGES)
    np.testing.assert_allclose(outputs["probabilities"], model(IMAGES), atol=1e-6)
    assert outputs["classes"].numpy().astype(int).tolist() == model(IMAGES).numpy().argmax(1).tolist()


def test_epsilon_is_declared_with_a_batch_axis_as_a_batching_server_needs(version):
    saved = saved_model_pb2.SavedModel.FromString((version / "saved_model.pb").read_bytes())
    signatures = saved.meta_graphs[0].signature_def
    for name in ("serving_default", "serving_bytes", "serving_certified"):
        tensors = [*signatures[name].inputs.values(), *signatures[name].outputs.values()]
        assert {tensor.tensor_shape.dim[0].size for tensor in tensors} == {-1}


def test_the_temperature_changes_the_probabilities_alone(tmp_path):
    model, images = tiny(), rk.data.as_pixels(noise(4, 2, 2, 2))
    record = rk.provenance.Provenance(temperature=2.5, class_names=NAMES)
    rk.provenance.attach(model, record)
    loaded = tf.saved_model.load(str(rk.export(model, tmp_path)))
    outputs = loaded.signatures["serving_default"](images=images)
    np.testing.assert_allclose(outputs["logits"], model(images), atol=1e-6)
    np.testing.assert_allclose(outputs["probabilities"], tf.nn.softmax(model(images) / 2.5), atol=1e-6)
    assert outputs["classes"].numpy()[0].decode() == NAMES[np.argmax(model(images)[0])]
    assert rk.provenance.Provenance.from_json(loaded.provenance.numpy()) == record


@pytest.mark.parametrize(
    "ending",
    [
        layers.Activation("sigmoid"),
        layers.Lambda(tf.sigmoid),
        keras.Sequential([layers.Softmax(), layers.Reshape((3,))]),
    ],
)
def test_outputs_that_are_probabilities_get_no_second_softmax(ending, tmp_path):
    model, images = (
        keras.Sequential([keras.Input((2, 2, 2)), tiny(), ending]),
        np.ones((1, 2, 2, 2), "float32"),
    )
    outputs = tf.saved_model.load(str(rk.export(model, tmp_path))).signatures["serving_default"](
        images=images
    )
    for name in ("logits", "probabilities"):
        np.testing.assert_allclose(outputs[name], model(images), atol=1e-6)


def test_a_folder_may_have_glob_characters_in_its_name(tmp_path):
    model, images = tiny(), np.ones((1, 2, 2, 2), np.float32)
    moved = rk.export(model, tmp_path / "run[1]*").rename(tmp_path / "plain")
    outputs = tf.saved_model.load(str(moved)).signatures["serving_default"](images=images)
    np.testing.assert_allclose(outputs["logits"], model(images), atol=1e-6)


def test_a_subclassed_model_exports_without_certificates(tmp_path):
    class Sines(keras.Model):
        def __init__(self):
            super().__init__()
            self.dense = layers.Dense(2)

        def call(self, images):
            return self.dense(keras.ops.sin(keras.ops.mean(images, axis=(1, 2))))

    model, images = Sines(), rk.data.as_pixels(noise(2, 3, 3, 2))
    with pytest.raises(ValueError, match="built classifier"):
        rk.export(model, tmp_path)
    expected = model(images)
    loaded = tf.saved_model.load(str(rk.export(model, tmp_path)))
    assert list(loaded.signatures) == ["serving_default"]
    np.testing.assert_allclose(
        loaded.signatures["serving_default"](images=images)["logits"], expected, atol=1e-6
    )


def test_dead_units_are_skipped_without_changing_any_logit_or_gradient(tmp_path):
    body = [layers.Conv2D(40, 1, activation="relu"), layers.MaxPooling2D(), layers.Flatten()]
    model = keras.Sequential([keras.Input((2, 2, 2)), *body, layers.Dense(3)])
    model.layers[0].bias.assign(np.where(np.arange(40) < 30, -1.0, 0.5))
    assert rk.bounds.without_dead_units(model, (2, 2, 2)).layers[0].filters == 10
    loaded = tf.saved_model.load(str(rk.export(model, tmp_path)))
    serve = loaded.signatures["serving_default"]
    for top in (1, 50):  # Beyond [0, 1] the dead units wake up.
        images = tf.random.stateless_uniform((5, 2, 2, 2), (0, 0), maxval=top)
        with tf.GradientTape(persistent=True) as tape:
            tape.watch(images)
            served, direct = serve(images=images)["logits"], model(images)
        np.testing.assert_allclose(served, direct, atol=1e-4)
        np.testing.assert_allclose(tape.gradient(served, images), tape.gradient(direct, images), atol=1e-4)
    attack, batch = rk.attacks.PGD(rk.Linf(0.1), 2), (images / 50, [0] * 5)
    saved = rk.evaluation.load_classifier(tmp_path)
    np.testing.assert_allclose(attack(saved, *batch), attack(model, *batch), atol=1e-6)


def test_frozen_prelu_slopes_of_any_size_give_the_same_logits(tmp_path):
    stack = [keras.Input((16, 16, 2))]
    for slope in (0.25, -0.5, 1.5, 0.0):
        prelu = layers.PReLU(keras.initializers.Constant(slope), shared_axes=[1, 2, 3])
        stack += [layers.Conv2D(4, 3, padding="same"), prelu, layers.MaxPooling2D()]
    model = keras.Sequential([*stack, layers.Flatten(), layers.Dense(3)])
    images = tf.random.stateless_uniform((5, 16, 16, 2), (0, 0))
    serve = tf.saved_model.load(str(rk.export(model, tmp_path))).signatures["serving_default"]
    np.testing.assert_allclose(serve(images=images)["logits"], model(images), atol=1e-5)


def test_only_keras_models_of_images_are_exported(tmp_path):
    def scores(images):
        return images.reshape(len(images), -1)[:, :3] - 0.5

    for model in (scores, rk.adapt(scores, (4, 4, 1))):
        with pytest.raises(ValueError, match="Export needs a Keras model"):
            rk.export(model, tmp_path)
    of_signals = keras.Sequential([keras.Input((5,)), keras.layers.Dense(2)])
    with pytest.raises(ValueError, match=r"\(H, W, C\), but these have the shape \(5,\)"):
        rk.export(of_signals, tmp_path, images=np.zeros((2, 5), "float32"))
    assert not list(tmp_path.iterdir())
