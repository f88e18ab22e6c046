"""These also run on the JAX and PyTorch backends, from test_backends.py."""

from pathlib import Path

import keras
import numpy as np
import pytest

from roboc_keras import centers
from roboc_keras.layers import MaxMahalanobisDense, NamedDense, OrthogonalDense
from tests.head_support import policy, random, to_numpy, vector_classifier

HEADS = [OrthogonalDense, MaxMahalanobisDense, NamedDense]


def test_logits_are_features_times_the_papers_matrix():
    expected = 5.0 * np.array([[1, -1, -1], [1, 1, -1], [1, -1, 1], [1, 1, 1]])
    head, features = OrthogonalDense(3), random(6, 4)
    np.testing.assert_allclose(to_numpy(head(features)), features @ expected, atol=1e-5)
    np.testing.assert_array_equal(to_numpy(head.kernel), expected)


@pytest.mark.parametrize("width", [10, 13, 200, 256, 768, 1280])
def test_centres_are_orthogonal_with_length_scale(width):
    head = OrthogonalDense(np.int64(10), scale=3)
    head.build((None, width))
    kernel = to_numpy(head.kernel)
    np.testing.assert_allclose(kernel.T @ kernel, 9 * np.eye(10), atol=1e-4)


def test_head_is_unchanged_by_fit_even_after_unfreezing():
    classifier = vector_classifier()
    classifier.trainable = False
    classifier.trainable = True
    before = classifier.get_weights()
    loss = keras.losses.SparseCategoricalCrossentropy(from_logits=True)
    classifier.compile(keras.optimizers.SGD(0.1, weight_decay=0.1), loss)
    classifier.fit(random(6, 5), np.arange(6) % 3, verbose=0)
    assert not classifier.layers[-1].trainable_weights
    assert not np.array_equal(classifier.get_weights()[0], before[0])
    np.testing.assert_array_equal(classifier.get_weights()[-1], before[-1])


@pytest.mark.parametrize("name", ["mixed_float16", "mixed_bfloat16", "bfloat16"])
@pytest.mark.parametrize("head", HEADS)
def test_logits_stay_float32_under_low_precision(name, head):
    with policy(name):
        classifier = vector_classifier(head=head)
        logits = classifier(random(4, 5))
    features = to_numpy(keras.ops.cast(classifier.layers[0](random(4, 5)), "float32"))
    assert keras.backend.standardize_dtype(logits.dtype) == "float32"
    np.testing.assert_allclose(to_numpy(logits), features @ to_numpy(classifier.layers[1].kernel), atol=1e-5)


@pytest.mark.parametrize("head", HEADS)
def test_saved_head_keeps_names_and_centres_when_the_construction_changes(head, tmp_path, monkeypatch):
    classifier = vector_classifier(head=head, class_names=np.array(["é", "b c", "<d>"]))
    classifier.save(tmp_path / "model.keras")
    for construction in "orthogonal", "max_mahalanobis":
        monkeypatch.setattr(centers, construction, lambda width, classes: np.zeros((width, classes)))
    loaded = keras.saving.load_model(tmp_path / "model.keras")
    assert loaded.layers[-1].class_names == ("é", "b c", "<d>")
    assert len(loaded.trainable_weights) == len(classifier.trainable_weights)
    np.testing.assert_array_equal(to_numpy(loaded(random(4, 5))), to_numpy(classifier(random(4, 5))))


def test_a_classifier_stored_by_version_0_1_opens():
    """Never regenerate these files: they stand for the ones that users have."""
    folder = Path(__file__).parent / "stored"
    expected = np.load(folder / "head.npz")
    classifier = keras.saving.load_model(folder / "head_classifier.keras")
    np.testing.assert_allclose(to_numpy(classifier(expected["images"])), expected["logits"], atol=1e-3)
    assert classifier.layers[-1].class_names == ("a", "b", "c")


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"units": 0}, "positive integer"),
        ({"units": 2.5}, "positive integer"),
        ({"units": 2, "scale": 0}, "positive number"),
        ({"units": 2, "scale": float("nan")}, "positive number"),
        ({"units": 2, "class_names": ["a"]}, "1 class names for 2"),
        ({"units": 2, "class_names": ["a", "a"]}, "appears 2 times"),
        ({"units": 2, "class_names": "ab"}, "label order"),
        ({"units": 2, "class_names": {"a", "b"}}, "label order"),
    ],
)
def test_bad_settings_are_refused(options, message):
    with pytest.raises(ValueError, match=message):
        OrthogonalDense(**options)


def test_a_feature_map_is_refused():
    with pytest.raises(ValueError, match="Flatten"):
        OrthogonalDense(3)(random(2, 4, 4, 8))
