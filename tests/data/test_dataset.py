import numpy as np
import pytest

from roboc_keras.data import Dataset, Split, as_pixels


def matched(names, labels, model_names, classes):
    split = Split(np.zeros((len(labels), 1, 1, 1), np.uint8), np.array(labels))
    dataset = Dataset("data", None, None, split, len(names) if names else max(labels) + 1, names)
    result = dataset.matched_to(model_names, classes)
    assert result.classes == classes
    assert result.test.images is split.images
    return result.test.labels.tolist()


def test_pixels_are_float32_in_the_unit_range():
    pixels = as_pixels(np.array([0, 51, 255], np.uint8))
    assert pixels.dtype == np.float32
    np.testing.assert_array_equal(pixels, np.float32([0, 0.2, 1]))
    assert as_pixels(pixels) is pixels


def test_classes_are_matched_by_name_when_one_is_missing():
    assert matched(("cat", "eel"), [0, 1, 1], ("eel", "dog", "cat"), 3) == [2, 0, 0]


def test_an_empty_class_need_not_be_known_to_the_model():
    assert matched(("cat", "logs"), [0], ("dog", "cat"), 2) == [1]


def test_case_and_separators_are_passed_over_unless_they_matter():
    assert matched(("ankle_boot", "T-shirt_top"), [0, 1], ("T-shirt/top", "Ankle boot"), 2) == [1, 0]
    assert matched(("A", "a"), [0, 1], ("a", "A"), 2) == [1, 0]
    with pytest.raises(ValueError, match="no class named 'ab'"):
        matched(("ab",), [0], ("Ab", "aB"), 2)


def test_an_unknown_class_is_named():
    with pytest.raises(ValueError, match=r"no class named 'fox'.*'cat', 'dog'"):
        matched(("cat", "fox"), [0, 1], ("cat", "dog"), 2)


def test_numbered_folders_stand_for_outputs_unless_the_names_are_numbers():
    assert matched(("0", "2"), [0, 1], ("x", "y", "z"), 3) == [0, 2]
    assert matched(("0", "2"), [0, 1], None, 3) == [0, 2]
    assert matched(("0", "2"), [0, 1], ("2", "1", "0"), 3) == [2, 0]


def test_without_names_folders_count_in_order_only_if_all_are_there():
    assert matched(("cat", "dog"), [1, 0], None, 2) == [1, 0]
    with pytest.raises(ValueError, match="one folder for each"):
        matched(("cat", "eel"), [0, 1], None, 3)


def test_unnamed_labels_must_fit_the_model():
    assert matched(None, [0, 1], ("a", "b", "c"), 3) == [0, 1]
    with pytest.raises(ValueError, match="labels up to 5, but the model has 3"):
        matched(None, [5], None, 3)
