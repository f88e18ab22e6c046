import os
import unicodedata
import warnings

import numpy as np
import pytest

from roboc_keras.data import batches, load
from tests.data.support import class_folders, encoded, noise, write

PETS = {"cat": 10, "dog": 20, "eel": 30}


@pytest.fixture
def pets(tmp_path):
    for split in ("train", "test"):
        class_folders(tmp_path / "pets" / split, PETS)
    return tmp_path / "pets"


def levels(split):
    return split.images[:, 0, 0, 0].tolist()


def test_classes_are_sorted_and_interleaved(pets):
    dataset = load(pets)
    assert (dataset.name, dataset.classes, dataset.class_names) == (str(pets.resolve()), 3, tuple(PETS))
    assert dataset.validation is None
    assert isinstance(dataset.train.images, np.memmap)
    assert dataset.train.labels.dtype == np.int64
    assert dataset.test.labels.tolist() == [0, 1, 2, 0, 1, 2]
    assert levels(dataset.test) == [10, 20, 30, 10, 20, 30]


@pytest.mark.parametrize("folder", ["val", "validation", "Valid"])
def test_a_validation_folder_is_found(pets, folder):
    class_folders(pets / folder, {"dog": 21})
    assert load(pets).validation.labels.tolist() == [1, 1]


def test_two_validation_folders_are_refused(pets):
    class_folders(pets / "val", PETS), class_folders(pets / "validation", PETS)
    with pytest.raises(ValueError, match="two folders for one split"):
        load(pets)


def test_system_files_change_nothing(pets):
    for junk in (
        "cat/._0.png",
        "cat/Thumbs.db",
        ".DS_Store",
        "__MACOSX/cat/0.png",
        ".ipynb_checkpoints/a.png",
    ):
        write(pets / "train" / junk, b"junk")
    write(pets / "__MACOSX/train/cat/._0.png", b"junk")
    with warnings.catch_warnings(action="error"):
        dataset = load(pets)
    assert (dataset.class_names, len(dataset.train)) == (tuple(PETS), 6)


def test_any_case_and_depth_loads_and_other_files_are_counted(pets):
    write(pets / "train/cat/summer 2020/Été.JPG", encoded(np.full((4, 4), 10, np.uint8), "JPEG"))
    write(pets / "train/cat/notes.txt", b"hello"), write(pets / "train/loose.png", noise(4, 4))
    with pytest.warns(UserWarning, match="Skipped 2 file"):
        assert np.bincount(load(pets).train.labels).tolist() == [3, 2, 2]


@pytest.mark.skipif(os.name == "nt", reason="links need privileges on Windows")
def test_links_are_followed_but_not_in_circles(pets, tmp_path):
    class_folders(tmp_path, {"more": 10})
    (pets / "train/cat/more").symlink_to(tmp_path / "more")
    (pets / "train/cat/again").symlink_to(pets / "train/cat")
    (pets / "train/cat/up").symlink_to(pets / "train")
    assert np.bincount(load(pets).train.labels).tolist() == [4, 2, 2]


def test_a_corrupt_image_is_named_but_only_if_its_split_is_asked_for(pets):
    write(pets / "train/dog/broken.png", b"not an image")
    assert len(load(pets, splits=["test"], image_size=4, channels=1).test) == 6
    with pytest.raises(ValueError, match=r"broken\.png"):
        load(pets)


def test_a_lone_test_folder_serves_evaluation_and_not_training(tmp_path):
    class_folders(tmp_path / "data/test", PETS)
    assert len(load(tmp_path / "data", splits=["test"]).test) == 6
    with pytest.raises(ValueError, match="no train split, only test"):
        load(tmp_path / "data", splits=["train"])


def test_validation_stands_in_for_a_missing_test_split(pets):
    (pets / "test").rename(pets / "val")
    assert load(pets).test is None
    with warnings.catch_warnings(action="error"):
        dataset = load(pets, splits=["test"])
    assert (len(dataset.test), dataset.test_source) == (6, "validation")
    assert "test 6 (validation)" in dataset.describe()


def test_a_bare_folder_never_tests_a_model_on_its_training_images(tmp_path):
    root = tmp_path / "bare"
    for level in range(100):
        write(root / "ab"[level % 2] / f"{level}.png", np.full((2, 2), level, np.uint8))
    train = levels(load(root, splits=["train"]).train)
    test = levels(load(root, splits=["test"], trained_on=True).test)
    assert sorted(train + test) == list(range(100))
    assert 4 <= len(test) <= 16
    assert len(load(root, splits=["test"]).test) == 100
    write(root / "a/new.png", np.full((2, 2), 200, np.uint8))
    assert not set(train) & set(levels(load(root, splits=["test"], trained_on=True).test))


def test_a_class_may_be_called_train(tmp_path):
    class_folders(tmp_path / "vehicles", {"bus": 1, "train": 2})
    assert load(tmp_path / "vehicles", splits=["test"]).class_names == ("bus", "train")


def test_an_extra_level_from_unpacking_is_passed_through(tmp_path):
    class_folders(tmp_path / "download/pets/train", PETS)
    assert load(tmp_path / "download").class_names == tuple(PETS)


def test_a_test_class_unknown_to_train_is_refused(pets):
    class_folders(pets / "test", {"Dogs": 20})
    with pytest.raises(ValueError, match="'Dogs'"):
        load(pets)


def test_accents_match_in_either_unicode_form(tmp_path):
    composed, decomposed = (unicodedata.normalize(form, "café crème") for form in ("NFC", "NFD"))
    class_folders(tmp_path / "data/train", {composed: 1, "tea": 2})
    class_folders(tmp_path / "data/test", {decomposed: 1})
    dataset = load(tmp_path / "data", splits=["test"])
    assert dataset.class_names == (composed, "tea")
    assert dataset.matched_to(("tea", decomposed), 2).test.labels.tolist() == [1, 1]


@pytest.mark.parametrize(
    ("sizes", "expected"),
    [
        ([(200, 300)] * 3, (200, 300)),
        ([(20, 30), (24, 36), (90, 90)], (24, 36)),
        ([(200, 400), (250, 500), (300, 600)], (64, 128)),
        ([(600, 800)] * 3, (96, 128)),
    ],
)
def test_the_default_size_is_the_common_one_or_a_small_median(tmp_path, sizes, expected):
    for index, size in enumerate(sizes):
        class_folders(tmp_path / "data/train", {str(index): 0}, count=1, size=size)
    class_folders(tmp_path / "data/test", {"0": 0}, size=(3, 3))
    assert load(tmp_path / "data", splits=["test"]).image_shape == (*expected, 1)


def test_one_colour_image_among_many_grey_ones_keeps_colour(pets, monkeypatch):
    monkeypatch.setattr("roboc_keras.data.folders.SURVEYED", 1)
    write(pets / "train/eel/z.png", noise(4, 4, 3))
    assert load(pets).image_shape == (4, 4, 3)
    assert load(pets, image_size=(6, 2), channels=1).image_shape == (6, 2, 1)


def test_large_files_decoded_in_threads_keep_their_order(tmp_path):
    images = noise(20, 48, 48, 3)
    for index, image in enumerate(images):
        write(tmp_path / "data/test/a" / f"{index:02}.png", image)
    np.testing.assert_array_equal(load(tmp_path / "data").test.images, images)


def test_files_are_decoded_once_and_again_after_an_edit(pets, monkeypatch):
    decoded, decode = [], batches.decode
    monkeypatch.setattr(batches, "decode", lambda *job: decoded.append(job) or decode(*job))
    load(pets), load(pets)
    assert len(decoded) == 12
    write(pets / "test/cat/0.png", np.full((4, 4), 11, np.uint8))
    assert levels(load(pets).test)[0] == 11
    assert len(decoded) == 18


def test_folders_without_classes_or_images_are_refused(tmp_path):
    write(tmp_path / "flat/a.png", noise(2, 2))
    with pytest.raises(ValueError, match="no class folders"):
        load(tmp_path / "flat")
    (tmp_path / "empty/a").mkdir(parents=True)
    with pytest.raises(ValueError, match="two classes or more"):
        load(tmp_path / "empty")
    with pytest.raises(ValueError, match="no images"):
        load(tmp_path / "empty", splits=["test"])
