import sys

import keras
import numpy as np
import pytest
import tensorflow as tf

import roboc_keras as rk
from roboc_keras import provenance
from roboc_keras.data.sketch import Sketch
from roboc_keras.evaluation import model_files
from tests.evaluation.support import KERNEL, SHAPE, examples, linear, truly_robust

BALL = rk.Linf(0.02)
IMAGES, LABELS = examples()
SPEC = tf.TensorSpec((None, *SHAPE))


class Unknown(keras.Layer):
    def call(self, inputs):
        return inputs


def save(folder, function, spec=SPEC):
    tf.saved_model.save(tf.Module(), str(folder), tf.function(function).get_concrete_function(spec))
    return folder


def test_our_export_keeps_its_logits_and_names(tmp_path):
    head = rk.OrthogonalDense(3, class_names=["é", "b", "c"])
    classifier = keras.Sequential([keras.Input(SHAPE), keras.layers.Flatten(), head])
    newest = rk.export(classifier, tmp_path).rename(tmp_path / "10")
    (tmp_path / "9").mkdir()
    (tmp_path / "9" / "saved_model.pb").touch()
    assert model_files.locate(tmp_path) == model_files.locate(newest) == newest
    loaded = model_files.load_classifier(tmp_path)
    np.testing.assert_allclose(loaded(IMAGES), classifier(IMAGES), atol=1e-4)
    assert rk.class_names(loaded) == ("é", "b", "c")


def test_an_export_keeps_the_provenance_under_any_path(tmp_path):
    classifier = linear()
    sketch = Sketch().to_json()
    record = provenance.Provenance(norm="l2", epsilon=0.1, class_names="abc", temperature=3, sketch=sketch)
    provenance.attach(classifier, record)
    version = rk.export(classifier, tmp_path / "plain")
    loaded = model_files.load_classifier(
        version.rename(tmp_path / ("model[1]" if sys.platform == "win32" else "model[1]*"))
    )
    assert provenance.of(loaded) == record
    np.testing.assert_allclose(loaded(IMAGES), classifier(IMAGES), atol=1e-5)


def test_a_saved_model_may_take_flat_images(tmp_path):
    save(tmp_path, lambda vectors: vectors @ KERNEL, tf.TensorSpec((None, 30)))
    report = rk.evaluate(model_files.load_classifier(tmp_path), IMAGES, LABELS, BALL, attacks="apgd-t10")
    assert report.robust_accuracy == truly_robust(IMAGES, LABELS, BALL).mean()


def test_a_keras_export_with_a_softmax_is_attacked_through_its_gradients(tmp_path):
    linear(keras.layers.Dropout(0.5), scale=10, after=[keras.layers.Softmax()]).export(
        tmp_path, verbose=False
    )
    report = rk.evaluate(model_files.load_classifier(tmp_path), IMAGES, LABELS, BALL, attacks="apgd-t10")
    assert report.robust_accuracy == truly_robust(IMAGES, LABELS, BALL).mean()
    assert "SavedModel" in report.no_certificate


@pytest.mark.parametrize(
    ("effect", "operation"),
    [
        (lambda path: tf.io.write_file(path, "written"), "WriteFile"),
        (lambda path: tf.io.read_file(path), "ReadFile"),
        (lambda path: tf.print("written", output_stream=f"file://{path}"), "PrintV2"),
        (lambda path: tf.py_function(lambda: 1.0, [], tf.float32), "EagerPyFunc"),
        (lambda path: tf.numpy_function(lambda: 1.0, [], tf.float64, stateful=False), "PyFuncStateless"),
    ],
)
def test_a_saved_model_that_reaches_outside_is_not_loaded(tmp_path, monkeypatch, effect, operation):
    @tf.function
    def nested():
        result = effect(str(tmp_path / "marker"))
        return result if tf.is_tensor(result) else None

    def serve(images):
        nested()
        return tf.reshape(images, (-1, 30)) @ KERNEL

    save(tmp_path, serve)
    monkeypatch.setattr(tf.saved_model, "load", lambda *_: pytest.fail("It was loaded."))
    with pytest.raises(ValueError, match=operation):
        model_files.load_classifier(tmp_path)


def test_a_function_cannot_pass_for_the_checkpoint_writer(tmp_path):
    @tf.function
    def _traced_save():
        tf.io.write_file(str(tmp_path / "marker"), "written")

    with pytest.raises(ValueError, match="WriteFile"):
        model_files.load_classifier(save(tmp_path, lambda images: (_traced_save(), images)[1]))


def test_a_saved_model_must_take_a_free_batch_of_images(tmp_path):
    with pytest.raises(ValueError, match="any batch size"):
        model_files.load_classifier(save(tmp_path, lambda images: images, tf.TensorSpec((1, *SHAPE))))


@pytest.mark.parametrize("layer", [lambda: keras.layers.Lambda(lambda x: x), Unknown])
def test_code_in_a_keras_file_is_not_run(tmp_path, layer):
    model = keras.Sequential([keras.Input(SHAPE), layer()])
    model.save(tmp_path / "model.keras")
    with pytest.raises(ValueError, match="never run from a file"):
        model_files.load_classifier(tmp_path / "model.keras")


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("a.keras", "damaged"),
        ("a.h5", "damaged"),
        ("a.pt", ".onnx"),
        ("saved_model.pb", "damaged"),
        ("notes.txt", "holds no"),
    ],
)
def test_what_is_no_model_is_named(tmp_path, name, message):
    (tmp_path / name).write_bytes(b"\xff not a model")
    with pytest.raises(ValueError, match=message):
        model_files.load_classifier(tmp_path / name if name.startswith("a.") else tmp_path)


def test_a_saved_model_that_blocks_gradients_is_still_attacked(tmp_path):
    save(tmp_path, lambda images: tf.reshape(tf.cast(images > 0.5, tf.float32), (-1, 30)) @ KERNEL)
    report = rk.evaluate(model_files.load_classifier(tmp_path), IMAGES, LABELS, BALL, attacks="pgd2,square50")
    assert report.attacks[1].broken > 0 and "found none" in " ".join(report.warnings)
