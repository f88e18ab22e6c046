import keras
import numpy as np
import pytest
import tensorflow as tf

from roboc_keras.inputs import checked
from tests.attacks_support import Faulty, linear

IMAGES = np.full((3, 4, 5, 1), 0.5, np.float32)
LABELS = np.array([2, 0, 1])


@pytest.mark.parametrize(
    "labels",
    [
        [2, 0, 1],
        np.uint8(LABELS),
        np.float32(LABELS),
        LABELS[:, None],
        np.eye(3)[LABELS],
        tf.constant(LABELS),
    ],
)
def test_label_forms_agree(labels):
    result = checked(tf.constant(IMAGES), labels, linear((4, 5, 1), 3))[1]
    assert result.dtype == np.int64
    assert result.tolist() == [2, 0, 1]


def test_images_are_not_copied():
    assert checked(IMAGES, LABELS)[0] is IMAGES
    raw = np.full(IMAGES.shape, 255, np.uint8)
    assert checked(raw, LABELS, allow_uint8=True)[0] is raw


@pytest.mark.parametrize(
    ("images", "labels", "message"),
    [
        (IMAGES * 255, LABELS, "127.5. Divide by 255"),
        (np.uint8(IMAGES * 255), LABELS, "Divide by 255"),
        (IMAGES - 1, LABELS, "standardisation"),
        (IMAGES * np.nan, LABELS, "NaN"),
        (IMAGES[..., 0], LABELS, "missing axis"),
        (IMAGES[:0], LABELS[:0], "empty"),
        (None, LABELS, "NoneType"),
        (IMAGES, LABELS[:2], "3 images but 2 labels"),
        (IMAGES, ["a", "b", "c"], "array of numbers"),
        (IMAGES, [0, -1, 1], "one is -1"),
        (IMAGES, [0, 0.5, 1], "one is 0.5"),
        (IMAGES, [0, np.nan, 1], "one is nan"),
        (IMAGES, np.full((3, 2), 0.5), "one-hot"),
        (IMAGES, [0, 1, 3], "3 classes"),
        (IMAGES[:, :3], LABELS, r"takes images of shape \(4, 5, 1\)"),
    ],
)
def test_bad_arrays_are_refused_in_one_line(images, labels, message):
    with pytest.raises(ValueError, match=message) as error:
        checked(images, labels, linear((4, 5, 1), 3))
    assert "\n" not in str(error.value)


def test_classes_of_a_subclassed_model_are_found_by_calling_it():
    with pytest.raises(ValueError, match="2 classes"):
        checked(IMAGES, LABELS, Faulty(linear((4, 5, 1), 2)))


def test_what_is_no_classifier_is_refused():
    convolution = keras.Sequential([keras.Input((4, 5, 1)), keras.layers.Conv2D(3, 1)])
    for model in (linear((4, 5, 1), 1), convolution):
        with pytest.raises(ValueError, match="must return logits"):
            checked(IMAGES, LABELS * 0, model)
    with pytest.raises(ValueError, match="must be a Keras model"):
        checked(IMAGES, LABELS, "model.keras")
