"""Folders as people arrange them give the same dataset as the clean layout."""

import os
import random
import shutil
import zipfile

import numpy as np
import pytest

from roboc_keras.data import load
from tests.data.support import class_folders, encoded, noise, write

SPELLINGS = [
    *(("train", "val", "test"), ("Training", "Validation", "Testing"), ("TRAIN", "dev", "TEST")),
    *(("training_set", "valid_set", "test_set"), ("seg_train", "seg_val", "seg_test")),
    *(("trainData", "valData", "testData"), ("trainset", "valset", "testset")),
    *(("1. Train images", "2. Val images", "3. Test images"), ("train2017", "val2017", "holdout")),
    ("entraînement", "validation", "eval"),
]
CLASSES = ["cat", "Dog", "café", "bullet_train", "test_tube", "sea lion", "7", "猫", "valid", "train"]
FORMATS = {"png": "PNG", "PNG": "PNG", "bmp": "BMP", "tiff": "TIFF"}


def summary(dataset):
    return {
        name: sorted(
            (dataset.class_names[label], image.tobytes())
            for image, label in zip(s.images, s.labels, strict=True)
        )
        for name, s in dataset.splits.items()
    }


@pytest.mark.filterwarnings("ignore:Skipped")
@pytest.mark.parametrize("seed", range(60))
def test_a_random_layout_gives_the_clean_layouts_dataset(tmp_path, seed):
    dice = random.Random(seed)
    names = dice.sample(CLASSES, dice.randint(2, 4))
    splits = dice.choice([[0, 1, 2], [0, 2], [None]])
    spelling = dice.choice(SPELLINGS)
    shapes = ["{split}/{name}", "{split}/{split}/{name}", "{split}/images/{name}", "{name}/{split}"]
    shape = dice.choice(shapes) if None not in splits else "{name}"
    if shape.startswith("{name}"):  # There, classes that are named like splits are ambiguous.
        names = [f"{name}s" if name in ("train", "valid") else name for name in names[:2]] + ["eel"]
    nested = "" if shape == "{name}/{split}" else dice.choice(["", "2020/", "day 1/night/"])
    root = tmp_path / "messy" / dice.choice(["", "archive", "archive/My data (1)"])
    images = iter(noise(400, 4, 5, 3, seed=seed))
    for split in splits:
        for name in names:
            for index in range(dice.randint(2, 4) if split is not None else 25):
                image, suffix = next(images), dice.choice(list(FORMATS))
                clean = "" if split is None else SPELLINGS[0][split]
                write(tmp_path / "clean" / clean / name / f"{index}.png", image)
                place = root / shape.format(split=spelling[split or 0], name=name)
                write(place / f"{nested}{dice.random()}.{suffix}", encoded(image, FORMATS[suffix]))
                write(place / dice.choice(["Thumbs.db", "._0.png", "notes.txt"]), b"junk")
    write(root / dice.choice(["README.md", "__MACOSX/train/cat/._0.png", ".DS_Store"]), b"junk")
    write(root / "__pycache__/script.pyc", b"junk")
    messy = tmp_path / "messy"
    if dice.random() < 0.4:
        messy = shutil.make_archive(tmp_path / "download", "zip", messy)
    dataset, clean = load(messy), load(tmp_path / "clean")
    assert dataset.class_names == clean.class_names == tuple(sorted(names))
    assert summary(dataset) == summary(clean)


def test_unlabelled_images_beside_the_splits_are_passed_over(tmp_path):
    for split in ("seg_train", "seg_test"):
        class_folders(tmp_path / "data" / split / split, {"sea": 50, "forest": 60})
    class_folders(tmp_path / "data/seg_pred", {"seg_pred": 70})
    with pytest.warns(UserWarning, match="Skipped 'seg_pred'"):
        assert load(tmp_path / "data").class_names == ("forest", "sea")


def test_splits_without_classes_are_not_taken_for_classes(tmp_path):
    class_folders(tmp_path / "data", {"train": 50, "test": 60})
    with pytest.raises(ValueError, match="are splits, but hold no class folders"):
        load(tmp_path / "data")
    write(tmp_path / "data/train.csv", b"file,label\n")
    with pytest.raises(ValueError, match=r"are splits.*header but no rows"):
        load(tmp_path / "data")


def test_a_class_of_trains_with_subfolders_is_not_taken_for_a_split(tmp_path):
    for name in ("bus", "car", "train"):
        class_folders(tmp_path / "data" / name, {"2020": 50, "2021": 60})
    with pytest.raises(ValueError, match="may be a split, or a class like 'bus', 'car'"):
        load(tmp_path / "data")


def test_numbered_folders_are_in_numeric_order_except_for_runs_without_a_sketch(tmp_path):
    root = class_folders(tmp_path / "data/test", {str(number): number for number in range(12)})
    test = load(root.parent).test
    assert test.labels.tolist() == test.images[:, 0, 0, 0].tolist()
    assert load(root.parent, hold_back="name").class_names[:3] == ("0", "1", "10")


def test_a_class_folder_named_in_latin_1_has_a_name_that_can_be_stored(tmp_path):
    try:
        class_folders(tmp_path / "data/train", {os.fsdecode(b"caf\xe9"): 50, "tea": 60})
    except OSError, UnicodeError:
        pytest.skip("this file system allows only Unicode names")
    assert load(tmp_path / "data").class_names == ("café", "tea")


def zipped(path, members):
    with zipfile.ZipFile(path, "w") as archive:
        for name, content in members.items():
            archive.writestr(name, content)
    return path


def test_zips_from_windows_and_macos_keep_their_class_names(tmp_path):
    path = zipped(
        tmp_path / "a.zip", {"cafXX/0.png": encoded(noise(4, 4)), "tea\\0.png": encoded(noise(4, 4))}
    )
    write(path, path.read_bytes().replace(b"cafXX", "café".encode()))  # UTF-8, without its flag.
    assert load(path, splits=["test"]).class_names == ("café", "tea")


def test_a_damaged_or_oversized_zip_is_refused(tmp_path):
    image = encoded(noise(8, 8))
    content = zipped(tmp_path / "a.zip", {"a/0.png": image}).read_bytes()
    with pytest.raises(ValueError, match="cut short"):
        load(write(tmp_path / "short.zip", content[:-30]))
    with pytest.raises(ValueError, match=r"0\.png.*CRC"):
        load(write(tmp_path / "flipped.zip", content.replace(image[60:64], bytes(4))), splits=["test"])
    with zipfile.ZipFile(tmp_path / "bomb.zip", "w", zipfile.ZIP_BZIP2) as archive:
        archive.writestr("a/0.png", bytes(10**6))
    with pytest.raises(ValueError, match="limit of 1,100 times"):
        load(tmp_path / "bomb.zip")
    with pytest.raises(ValueError, match="limit of 100 levels"):
        load(zipped(tmp_path / "deep.zip", {"a/" * 2000 + "0.png": image}))


def test_heic_photos_load(tmp_path):
    for name, colour in {"a": (200, 40, 40), "b": (40, 40, 200)}.items():
        write(
            tmp_path / "data/train" / name / "IMG_1.HEIC", encoded(np.full((32, 48, 3), colour, "u1"), "HEIF")
        )
    images = load(tmp_path / "data").train.images
    assert images.shape == (2, 32, 48, 3)
    np.testing.assert_allclose(images[:, 5, 5], [(200, 40, 40), (40, 40, 200)], atol=4)
