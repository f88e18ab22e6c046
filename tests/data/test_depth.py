import struct
import zlib

import numpy as np
import pytest

from roboc_keras.data import as_pixels, load
from tests.data.support import encoded, png_claiming, write

RAMP = np.linspace(0, 1, 256).reshape(16, 16)


def stored(root, form, **splits):
    """A dataset of two classes with the given image in each split, as an `.npz` or as files."""
    if form == "npz":
        arrays = {f"x_{split}": np.stack([image, image.T]) for split, image in splits.items()}
        root.mkdir(exist_ok=True)
        np.savez(root / "data.npz", **arrays, **{f"y_{split}": [0, 1] for split in splits})
        return root / "data.npz"
    for split, image in splits.items():
        for name, turned in {"a": image, "b": image.T}.items():
            write(root / "data" / split / name / f"0.{form}", encoded(turned.copy(), form))
    return root / "data"


def first(split):
    return as_pixels(split.images[0, ..., 0])


@pytest.mark.parametrize("white", [255, 1023, 4095, 16383, 65535])
@pytest.mark.parametrize(("form", "dtype"), [("png", "u2"), ("tiff", "i4"), ("tiff", "f4"), ("npz", "f8")])
def test_a_plain_depth_is_found(tmp_path, form, dtype, white):
    dataset = load(stored(tmp_path, form, train=np.rint(RAMP * white).astype(dtype)))
    np.testing.assert_allclose(first(dataset.train), RAMP, atol=1 / 255)
    assert dataset.max_value == white


@pytest.mark.parametrize("dtype", [np.uint8, np.int64, bool])
def test_arrays_of_0_and_1_are_black_and_white(tmp_path, dtype):
    dataset = load(stored(tmp_path, "npz", train=(RAMP > 0.5).astype(dtype)))
    np.testing.assert_array_equal(first(dataset.train), RAMP > 0.5)


@pytest.mark.parametrize("form", ["png", "npz"])
def test_an_unclear_depth_is_refused_until_max_value_settles_it(tmp_path, form):
    path = stored(tmp_path, form, train=np.rint(RAMP * 1500).astype(np.uint16))
    with pytest.raises(ValueError, match=r"reach 1500.*--max_value"):
        load(path)
    with pytest.raises(ValueError, match="outside 0 to 255"):
        load(path, max_value=255)
    np.testing.assert_allclose(first(load(path, max_value=1500).train), RAMP, atol=1 / 255)


@pytest.mark.parametrize("form", ["png", "npz"])
def test_a_darker_test_split_gets_the_scale_of_training(tmp_path, form):
    bright, dark = (np.rint(RAMP * top).astype(np.uint16) for top in (4095, 1000))
    both = stored(tmp_path / "both", form, train=bright, test=dark)
    alone = stored(tmp_path / "alone", form, test=dark)
    sketch = load(both, splits=["train"]).sketch
    for dataset in (load(both, splits=["test"]), load(alone, trained_on=sketch)):
        np.testing.assert_allclose(first(dataset.test), dark / 4095, atol=1 / 255)


@pytest.mark.parametrize("form", ["png", "npz"])
def test_nearly_black_bytes_stop_the_description_and_max_value_reaches_evaluation(tmp_path, form):
    levels = np.rint(RAMP * 16).astype(np.uint8)
    path = stored(tmp_path, form, train=levels, test=levels[::-1])
    with pytest.raises(ValueError, match=r"nearly black.*16 of 255.*--max_value"):
        load(path).describe()
    dataset = load(path, max_value=16)
    assert "values 0 to 1 (1 is the stored value 16)" in dataset.describe()
    assert first(load(path, splits=["test"], trained_on=dataset.sketch).test).max() == 1


def colour_png(values):
    rows = b"".join(b"\0" + row.astype(">u2").tobytes() for row in values)
    return png_claiming(len(values), depth=16, colour_type=2, rows=rows)


def colour_tiff(values, order="<", deflated=False):
    """Written by hand, because Pillow cannot write 16-bit colour."""
    strip = (zlib.compress if deflated else bytes)(values.astype(f"{order}u2").tobytes())
    side, compression = len(values), 8 if deflated else 1
    tags = {
        256: side,
        257: side,
        258: 16,
        259: compression,
        262: 2,
        273: 122,
        277: 3,
        278: side,
        279: len(strip),
    }
    entries = b"".join(struct.pack(f"{order}HHIHH", tag, 3, 1, value, 0) for tag, value in tags.items())
    return (
        (b"II" if order == "<" else b"MM") + struct.pack(f"{order}HIH", 42, 8, 9) + entries + bytes(4) + strip
    )


@pytest.mark.parametrize(
    "encode",
    [colour_png, colour_tiff, lambda v: colour_tiff(v, ">"), lambda v: colour_tiff(v, deflated=True)],
)
def test_12_bit_colour_keeps_its_low_bytes(tmp_path, encode):
    values = np.random.default_rng(0).integers(0, 4096, (8, 8, 3))
    write(tmp_path / "data/a/0.png", encode(values))
    images = load(tmp_path / "data", splits=["test"]).test.images
    np.testing.assert_allclose(images[0], values * 255 / 4095, atol=0.5)


def test_a_dark_deep_file_that_the_survey_missed_is_refused(tmp_path, monkeypatch):
    monkeypatch.setattr("roboc_keras.data.folders.SURVEYED", 0)
    path = stored(tmp_path, "png", train=np.rint(RAMP * 4095).astype(np.uint16))
    with pytest.raises(ValueError, match=r"0\.png.*only 4095.*--max_value"):
        load(path, image_size=16, channels=1)


def test_runs_without_a_sketch_keep_their_scale(tmp_path):
    path = stored(tmp_path, "png", train=np.rint(RAMP * 4095).astype(np.uint16))
    assert load(path, hold_back="name").train.images.max() == 15
