"""A model's sketch finds its training images wherever they lie."""

import dataclasses
import json
import shutil
import zlib

import numpy as np
import pytest

from roboc_keras.data import count_copies, keys, load
from roboc_keras.data.keys import file_key, pixel_keys
from roboc_keras.data.sketch import Part
from tests.data.support import encoded, noise, write

IMAGES = noise(400, 6, 6, 1)
LABELS = np.arange(400) % 2


def folder(root, rows, name="{}.png", kind="PNG"):
    for row in rows:
        write(root / "ab"[LABELS[row]] / name.format(row), encoded(IMAGES[row, ..., 0], kind))
    return root


def contents(split):
    return {image.tobytes() for image in split.images}


def trained(path, **options):
    dataset = load(path, splits=["train", "validation"], **options)
    return dataset, json.loads(json.dumps(dataset.sketch))


def scored(path, sketch, **options):
    return load(path, splits=["test"], trained_on=sketch, **options)


@pytest.mark.parametrize(
    ("rows", "name", "kind"),
    [
        (range(200), "other_{}.png", "PNG"),
        (range(200), "deeper/{}.bmp", "BMP"),
        (range(70), "{}.png", "PNG"),
        (range(60, 400), "{}.png", "PNG"),
    ],
    ids=["renamed", "saved again", "most removed", "some removed and more added"],
)
def test_only_held_back_images_are_scored_wherever_they_lie(tmp_path, rows, name, kind):
    dataset, sketch = trained(folder(tmp_path / "photos", range(200)))
    held_back = contents(load(tmp_path / "photos").test)
    shutil.rmtree(tmp_path / "photos")
    found = scored(folder(tmp_path / "moved", rows, name, kind), sketch)
    assert found.test_source == "held-back tenth"
    assert not contents(found.test) & contents(dataset.train)
    assert contents(found.test) >= held_back & {IMAGES[row].tobytes() for row in rows}


def test_the_loaded_size_and_channels_do_not_matter(tmp_path):
    root = folder(tmp_path / "photos", range(200), "{}.jpg", "JPEG")
    dataset, sketch = trained(root, image_size=3)
    assert len(scored(root, sketch, image_size=9, channels=3).test) == 200 - len(dataset.train) < 40


@pytest.mark.parametrize("stored", [IMAGES, IMAGES / 255, IMAGES * 1.0, IMAGES.repeat(3, axis=3)])
def test_a_folder_is_recognised_in_an_npz(tmp_path, stored):
    dataset, sketch = trained(folder(tmp_path / "photos", range(200)))
    np.savez(tmp_path / "all.npz", x_test=stored[:200], y_test=LABELS[:200])
    assert len(scored(tmp_path / "all.npz", sketch).test) == dataset.held_back


def test_unrelated_images_are_all_scored(tmp_path):
    _, sketch = trained(folder(tmp_path / "photos", range(200)))
    found = scored(folder(tmp_path / "new", range(200, 400)), sketch)
    assert (len(found.test), found.test_source) == (200, "all images")


def test_each_split_is_known_when_given_alone(tmp_path):
    for split, rows in {"train": range(100), "val": range(100, 120), "test": range(120, 150)}.items():
        folder(tmp_path / "data" / split, rows)
    _, sketch = trained(tmp_path / "data")
    assert scored(tmp_path / "data", sketch).test_source == "test"
    assert len(scored(tmp_path / "data/test", sketch).test) == 30
    assert scored(tmp_path / "data/val", sketch).test_source == "validation"
    with pytest.raises(ValueError, match="was trained on images in"):
        scored(tmp_path / "data/train", sketch)


def test_training_arrays_saved_as_test_arrays_are_refused(tmp_path):
    np.savez(tmp_path / "a.npz", x_train=IMAGES, y_train=LABELS)
    np.savez(tmp_path / "b.npz", x_test=IMAGES[::-2], y_test=LABELS[::-2])
    dataset, sketch = trained(tmp_path / "a.npz")
    assert not dataset.can_be_tested
    with pytest.raises(ValueError, match="was trained on images in"):
        scored(tmp_path / "b.npz", sketch)


def test_a_folder_that_is_split_afterwards_gives_only_held_back_images(tmp_path):
    dataset, sketch = trained(folder(tmp_path / "data/train", range(300)))
    assert len(scored(tmp_path / "data", sketch).test) == dataset.held_back
    folder(tmp_path / "later/train", range(150)), folder(tmp_path / "later/test", range(150, 300))
    assert not contents(scored(tmp_path / "later", sketch).test) & contents(dataset.train)


def test_a_model_that_is_trained_further_remembers_both_sets(tmp_path):
    first, sketch = trained(folder(tmp_path / "first", range(150)))
    second, sketch = trained(folder(tmp_path / "second", range(150, 300)), trained_on=sketch)
    assert len(scored(tmp_path / "first", sketch).test) == first.held_back
    assert len(scored(tmp_path / "second", sketch).test) == second.held_back


def test_exact_copies_fall_on_one_side(tmp_path):
    folder(tmp_path / "data", range(100)), folder(tmp_path / "data", range(100), "copy of {}.tif", "TIFF")
    dataset = load(tmp_path / "data")
    assert len(dataset.test) == 2 * len(contents(dataset.test))
    assert count_copies(dataset.train, dataset.test) == 0


def test_copies_of_the_training_split_are_counted(tmp_path):
    folder(tmp_path / "data/train", range(60)), folder(tmp_path / "data/test", range(20, 70), "x{}.png")
    with pytest.warns(UserWarning, match="40 of the 50 test images"):
        dataset = load(tmp_path / "data")
    assert count_copies(dataset.train, dataset.test) == 40
    found = scored(tmp_path / "data", dataset.sketch).matched_to(("b", "a"), 2)
    assert found.copies.tolist() == [
        image.tobytes() in contents(dataset.train) for image in found.test.images
    ]
    assert found.copies.sum() == 40


def test_an_image_that_differs_in_one_pixel_is_no_copy():
    train = noise(50, 40, 40, 3)
    test = train[:20].copy()
    test[5:, 17, 23, 1] ^= 1
    assert count_copies(train, test) == count_copies(train, test.astype(np.float32) / 255) == 5


@pytest.mark.parametrize("channels", [1, 3, 4])
def test_the_keys_of_a_batch_are_those_of_its_images(channels):
    images = noise(9, 5, 6, channels)
    images[:3] = images[:3, ..., :1]
    images[3:6, 2] = 0
    for batch in (images, np.asfortranarray(images), images[:, ::-1], images / 255):
        assert keys.pixel_keys(batch).tolist() == [keys.pixel_key(image) for image in batch]


def test_runs_without_a_sketch_keep_their_split_by_name(tmp_path):
    dataset = load(folder(tmp_path / "data", range(100)), hold_back="name")
    by_name = {IMAGES[row].tobytes() for row in range(100) if zlib.crc32(b"%d.png" % row) % 10 == 0}
    assert contents(dataset.test) == by_name
    assert contents(scored(tmp_path / "data", True, hold_back="name").test) == by_name


def test_keys_and_sketches_never_change():
    """Stored models depend on both."""
    keys = pixel_keys(np.arange(48, dtype=np.uint8).reshape(4, 2, 2, 3))
    assert (int(keys[0]), zlib.crc32(Part.of("train", None, keys).signs)) == (6543284205211650379, 3355518394)


def test_tagging_a_jpeg_keeps_its_key():
    plain, other = (encoded(image[..., 0], "JPEG") for image in IMAGES[:2])
    assert file_key(plain) == file_key(encoded(IMAGES[0, ..., 0], "JPEG", 1, comment="x")) != file_key(other)


@pytest.mark.parametrize("size", [10, 300, 20_000])
def test_the_sketch_is_small_finds_its_set_and_no_other(size):
    random = np.random.default_rng(size)
    keys = random.integers(0, 2**64, size, np.uint64)
    part = Part.of("train", None, keys)
    assert len(part.signs) <= min(max(size // 4, 32), 2048)
    assert part.recognises(keys) and part.recognises(keys[: max(50, size // 100)])
    assert not any(part.recognises(random.integers(0, 2**64, count, np.uint64)) for count in range(0, 900, 9))
    assert not any(part.recognises(keys[row : row + 1]) for row in range(10))


def test_a_damaged_sketch_is_refused(tmp_path):
    root = folder(tmp_path / "data", range(40))
    _, sketch = trained(root)
    short = dataclasses.asdict(Part("train", None, b"")) | {"signs": ""}
    for damaged in ({}, sketch | {"version": 9}, sketch | {"parts": [{}]}, sketch | {"parts": [short]}):
        with pytest.raises(ValueError, match="unreadable"):
            scored(root, damaged)
