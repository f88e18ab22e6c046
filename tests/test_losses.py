"""These also run on the JAX and PyTorch backends, from test_backends.py."""

from pathlib import Path

import keras
import numpy as np
import pytest

from roboc_keras import centers
from roboc_keras.heads import encoder, head
from roboc_keras.layers import OrthogonalDense
from roboc_keras.losses import CompactnessLoss, center_distance
from tests.head_support import policy, random, to_numpy, vector_classifier

LABELS = np.array([0, 2, 1, 1])
KERNEL = 10 * centers.orthogonal(8, 3)


def reference(features, labels, kernel):
    width = len(kernel)
    return [
        sum((float(row[i]) - float(kernel[i, label])) ** 2 for i in range(width)) / width
        for row, label in zip(features, labels, strict=True)
    ]


@pytest.fixture
def loss():
    return CompactnessLoss(head(vector_classifier()), reduction=None)


@pytest.mark.parametrize(("width", "classes"), [(8, 3), (3, 3), (13, 5), (16, 40), (1, 1)])
def test_loss_matches_numpy(width, classes):
    layer = head(vector_classifier(width, classes))
    features, labels, weights = random(7, width), np.arange(7) * 3 % classes, random(7)
    expected = reference(features, labels, to_numpy(layer.kernel))
    np.testing.assert_allclose(to_numpy(center_distance(features, labels, layer.kernel)), expected, rtol=1e-5)
    weighted = CompactnessLoss(layer)(labels, features, sample_weight=weights)
    np.testing.assert_allclose(to_numpy(weighted), np.mean(expected * weights), rtol=1e-5)


@pytest.mark.parametrize("dtype", [f"{sign}int{bits}" for sign in ("", "u") for bits in (8, 16, 32, 64)])
@pytest.mark.parametrize("shape", [(4,), (4, 1)])
def test_every_label_type_gives_the_same_loss(loss, dtype, shape):
    expected = reference(random(4, 8), LABELS, KERNEL)
    values = loss(LABELS.astype(dtype).reshape(shape), random(4, 8))
    np.testing.assert_allclose(to_numpy(values), expected, rtol=1e-5)


def test_large_labels_survive_mixed_precision():
    with policy("mixed_bfloat16"):
        layer = head(vector_classifier(32, 1000))
        features = to_numpy(layer.kernel).T[[999, 257]]
        assert float(CompactnessLoss(layer)(np.array([999, 257]), features)) == 0


def test_one_step_of_a_compiled_encoder_is_the_one_worked_by_hand():
    classifier, inputs = vector_classifier(), random(4, 5)
    weights, bias, kernel = classifier.get_weights()
    model = encoder(classifier)
    model.compile(keras.optimizers.SGD(0.5), CompactnessLoss(head(classifier)))
    model.fit(inputs, LABELS, verbose=0)
    gradient = inputs.T @ (2 * (inputs @ weights + bias - kernel.T[LABELS]) / 8) / 4
    np.testing.assert_allclose(classifier.get_weights()[0], weights - 0.5 * gradient, atol=1e-5)


def test_a_compiled_encoder_reloads_with_its_own_centres(tmp_path):
    classifier = vector_classifier(scale=4)
    head(classifier).kernel.assign(random(8, 3))
    model = encoder(classifier)
    model.compile("sgd", CompactnessLoss(head(classifier)))
    model.fit(random(4, 5), LABELS, verbose=0)
    model.save(tmp_path / "encoder.keras")
    loaded = keras.saving.load_model(tmp_path / "encoder.keras")
    expected = np.mean(reference(to_numpy(model(random(4, 5))), LABELS, random(8, 3)))
    assert loaded.fit(random(4, 5), LABELS, verbose=0).history["loss"] == pytest.approx([expected], rel=1e-5)


def test_an_encoder_stored_by_version_0_1_opens():
    folder = Path(__file__).parent / "stored"
    expected = np.load(folder / "head.npz")
    model = keras.saving.load_model(folder / "head_encoder.keras")
    value = model.loss(expected["labels"], model(expected["images"]))
    np.testing.assert_allclose(to_numpy(value), expected["loss"], rtol=1e-4)


@pytest.mark.parametrize("width", [8, 3])
def test_logits_are_refused_even_when_they_have_the_shape_of_features(width):
    classifier = vector_classifier(width, 3)
    loss = CompactnessLoss(head(classifier))
    assert float(loss(LABELS, encoder(classifier)(random(4, 5)))) > 0
    with pytest.raises(ValueError, match=r"logits.*rk\.encoder"):
        loss(LABELS, classifier(random(4, 5)))
    classifier.compile("sgd", loss)
    with pytest.raises(ValueError, match=r"logits.*rk\.encoder"):
        classifier.fit(random(4, 5), LABELS, verbose=0)


@pytest.mark.parametrize("label", [-1, 3, 0.5, np.nan, 2**32])
def test_a_label_that_is_no_class_is_refused(loss, label):
    with pytest.raises(ValueError, match="from 0 to 2"):
        loss(np.array([0, label]), random(2, 8))


@pytest.mark.parametrize("xla", [False, True])
def test_a_bad_label_in_fit_raises_or_under_xla_gives_nan_and_no_update(xla):
    if xla and keras.backend.backend() == "torch":
        pytest.skip("PyTorch does not use XLA")
    classifier = vector_classifier()
    model, before = encoder(classifier), classifier.get_weights()
    model.compile("sgd", CompactnessLoss(head(classifier)), jit_compile=xla)
    if xla:
        assert np.isnan(model.train_on_batch(random(2, 5), np.array([-1, 3])))
        np.testing.assert_array_equal(classifier.get_weights()[0], before[0])
    else:
        with pytest.raises(Exception, match="from 0 to 2"):
            model.train_on_batch(random(2, 5), np.array([-1, 3]))


@pytest.mark.parametrize(
    ("labels", "features", "message"),
    [
        (np.eye(3), random(3, 8), "one-hot"),
        (np.array([1]), random(4, 8), "1 labels for 4"),
        (LABELS, random(4, 1), r"\(batch, 8\)"),
        (LABELS, random(4, 2, 8), r"\(batch, 8\)"),
    ],
)
def test_shapes_that_would_broadcast_are_refused(loss, labels, features, message):
    with pytest.raises(ValueError, match=message):
        loss(labels, features)


def test_an_empty_batch_has_no_distances(loss):
    assert tuple(center_distance(random(0, 8), LABELS[:0], KERNEL).shape) == (0,)


def test_the_head_must_have_centres():
    with pytest.raises(ValueError, match="fixed centres"):
        CompactnessLoss(keras.layers.Dense(3))
    with pytest.raises(ValueError, match="no centres yet"):
        CompactnessLoss(OrthogonalDense(3))(LABELS, random(4, 8))
