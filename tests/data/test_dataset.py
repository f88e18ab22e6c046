import numpy as np
import pytest

from roboc_keras.data import Dataset, Split, as_pixels, load, subset
from tests.data.support import noise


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


def test_names_that_are_numbers_match_those_numbers_in_either_direction():
    as_text = tuple(sorted(str(number) for number in range(12)))
    assert matched(as_text, range(12), None, 12) == [int(name) for name in as_text]
    assert matched(None, [2, 10], as_text, 12) == [as_text.index("2"), as_text.index("10")]
    assert matched(None, [1, 3], ("01", "02", "03"), 3) == [0, 2]


def test_numbers_whose_order_cannot_be_known_are_refused():
    with pytest.raises(ValueError, match=r"as numbers or as text.*0 to 11"):
        matched(tuple(str(number) for number in range(1, 13)), [0], None, 12)
    with pytest.raises(ValueError, match="no class named '0'"):
        matched(None, [0, 1], ("1", "2"), 2)


def labelled(labels, **fields):
    split = Split(noise(len(labels), 2, 2, 1), np.array(labels))
    return Dataset(
        "data", **{"train": None, "validation": None, "test": split, "classes": max(labels) + 1} | fields
    )


@pytest.mark.parametrize("seed", range(10))
def test_a_subset_has_every_class_in_proportion(seed):
    random = np.random.default_rng(seed)
    sizes = random.integers(1, 300, 6) ** 2 // 200 + 1
    labels, count = np.repeat(np.arange(6), sizes), int(random.integers(6, sizes.sum()))
    rows = subset(labelled(labels), count)
    taken = np.bincount(labels[rows], minlength=6)
    assert len(set(rows)) == count and taken.min() >= 1
    fair = sizes * count / sizes.sum()
    assert np.abs(taken - fair).max() <= 1.5 + (fair < 1).sum()


def test_a_subset_is_drawn_from_the_whole_of_a_class_but_a_named_set_gives_its_first_images():
    assert subset(labelled([0] * 1000), 50).max() > 800
    assert subset(labelled([0, 1]), 5).tolist() == subset(labelled([0, 1]), None).tolist() == [0, 1]
    assert subset(load("fashion_mnist_sample", splits=["test"]), 90).tolist() == list(range(90))


def test_the_description_gives_size_range_splits_and_classes():
    split = Split(np.uint8([51, 102, 255]).reshape(3, 1, 1, 1), np.array([0, 1, 1]))
    assert Dataset("pets", split, None, None, 2, ("cat", "dog"), held_back=4).describe().split("\n  ") == [
        "Data: pets",
        "Images: 1 x 1, grey, values 0.2 to 1",
        "Splits: train 3, held back for testing 4",
        "2 classes, with their train images: cat (1), dog (2)",
    ]


def test_a_million_images_of_a_thousand_classes_are_described_in_four_lines_from_a_sample():
    images = np.lib.stride_tricks.as_strided(noise(10**6 + 10**5), (10**6, 224, 224, 1), (1, 224, 1, 1))
    text = Dataset("large", Split(images, np.arange(10**6) % 1000), None, None, 1000).describe()
    assert "train 1,000,000" in text and "1,000 classes" in text and len(text) < 300


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"train": labelled([0, 0]).test}, "two classes or more"),
        ({"train": labelled([0, 1]).test}, "test images of '2', but no training images"),
        ({"train": labelled([0, 1, 2]).test, "held_back": 0}, "too few"),
        ({"train": Split(np.full((3, 2, 2, 1), 0.5, np.float32), np.arange(3))}, "is the same"),
        ({"test": Split(noise(3, 2, 2, 1) / np.float32(255**2), np.arange(3))}, "nearly black"),
    ],
)
def test_what_is_plainly_wrong_stops_the_description(fields, message):
    with pytest.raises(ValueError, match=message):
        labelled([0, 1, 2], **fields).describe()
