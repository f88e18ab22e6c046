import os
import tracemalloc
import zipfile

import numpy as np
import pytest

from roboc_keras.data import as_pixels, load
from tests.data.support import noise, write

IMAGES, LABELS = noise(6, 5, 7, 1), np.array([0, 2, 1, 1, 0, 2])


@pytest.fixture
def npz(tmp_path):
    def save(**arrays):
        np.savez(tmp_path / "data.npz", **{"x_train": IMAGES, "y_train": LABELS} | arrays)
        return tmp_path / "data.npz"

    return save


@pytest.mark.parametrize(
    "images",
    [
        *(
            IMAGES,
            IMAGES[..., 0],
            IMAGES.astype(np.int64),
            IMAGES * 1.0,
            IMAGES / 255,
            (IMAGES / 255).astype(">f4"),
        ),
        *(np.asfortranarray(IMAGES), IMAGES.transpose(0, 3, 1, 2)),
    ],
)
def test_images_load_in_any_common_form(npz, images):
    train = load(npz(x_train=images)).train
    assert train.images.dtype in (np.uint8, np.float32)
    np.testing.assert_allclose(as_pixels(train.images), IMAGES / 255, atol=1e-7)


@pytest.mark.parametrize(
    "labels", [LABELS.astype(np.uint8), LABELS[:, None], LABELS * 1.0, np.eye(3)[LABELS]]
)
def test_labels_load_in_any_common_form(npz, labels):
    dataset = load(npz(y_train=labels))
    assert (dataset.classes, dataset.class_names, dataset.train.labels.dtype) == (3, None, np.int64)
    np.testing.assert_array_equal(dataset.train.labels, LABELS)


def test_names_come_from_text_labels_or_from_class_names(npz):
    dataset = load(npz(y_train=np.array(["a", "b", "c"])[LABELS], x_test=~IMAGES[:1], y_test=[b"c"]))
    assert (dataset.class_names, dataset.test.labels.tolist()) == (("a", "b", "c"), [2])
    dataset = load(npz(class_names=list("zyxw")))
    assert (dataset.classes, dataset.class_names) == (4, tuple("zyxw"))


def test_classes_are_counted_over_every_split_but_only_those_asked_for_are_read(npz):
    dataset = load(npz(x_train=IMAGES * 9.0, X_val=IMAGES[:1], Y_val=[0]), splits=["validation"])
    assert (dataset.classes, dataset.train, len(dataset.validation)) == (3, None, 1)


def test_arrays_are_brought_to_the_size_and_channels_asked_for(npz):
    assert load(npz(), image_size=(3, 4), channels=3).train.images.shape == (6, 3, 4, 3)


@pytest.mark.parametrize(
    ("arrays", "message"),
    [
        ({"x_train": IMAGES / 127.5 - 1}, "x_train.*standardisation"),
        ({"x_train": IMAGES * np.nan}, "x_train.*NaN"),
        ({"x_train": IMAGES.astype(int) * 9}, "0 to 255"),
        ({"x_train": IMAGES.reshape(6, -1)}, r"\(6, 35\)"),
        ({"x_train": IMAGES[:0]}, "x_train"),
        ({"x_train": IMAGES.astype(object)}, "object"),
        ({"y_train": LABELS.astype(object)}, "y_train.*Object"),
        ({"y_train": LABELS[:5]}, "6 images but 5 labels"),
        ({"y_train": LABELS - 1}, "y_train.*-1"),
        ({"y_train": LABELS * 10**8}, "at most 1,000,000"),
        ({"class_names": ["a", "b"]}, "at most 2"),
        ({"x_test": IMAGES}, "x_test but no y_test"),
    ],
)
def test_bad_arrays_are_refused_by_name(npz, arrays, message):
    with pytest.raises(ValueError, match=message):
        load(npz(**arrays))


def test_wrong_keys_and_damaged_files_are_refused(npz, tmp_path):
    np.savez(tmp_path / "other.npz", IMAGES)
    with pytest.raises(ValueError, match="holds 'arr_0', but needs x_train"):
        load(tmp_path / "other.npz")
    content = npz().read_bytes()
    with pytest.raises(ValueError, match="cut short"):
        load(write(tmp_path / "short.npz", content[:-40]))
    with pytest.raises(ValueError, match=r"x_train.*CRC"):
        load(write(tmp_path / "flipped.npz", content.replace(IMAGES.tobytes(), bytes(IMAGES.size))))


def test_a_large_file_streams(tmp_path):
    images = np.zeros((20_000, 32, 32, 3), np.uint8)
    images[:, 0, 0, 0] = np.arange(len(images)) % 251
    np.savez_compressed(tmp_path / "large.npz", x_test=images, y_test=np.zeros(len(images)))
    tracemalloc.start()
    loaded = load(tmp_path / "large.npz").test.images
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert peak < images.nbytes / 2
    np.testing.assert_array_equal(loaded[:, 0, 0, 0], images[:, 0, 0, 0])


def test_labels_from_1_give_no_empty_class(npz, tmp_path):
    dataset = load(npz(y_train=LABELS + 1))
    assert (dataset.classes, dataset.class_names) == (3, ("1", "2", "3"))
    np.testing.assert_array_equal(dataset.train.labels, LABELS)
    assert load(npz(y_train=LABELS + 1), hold_back="name").classes == 4
    np.savez(tmp_path / "test.npz", x_test=IMAGES[:2], y_test=[3, 2])
    alone = load(tmp_path / "test.npz")
    assert alone.test.labels.tolist() == [3, 2], "test labels may simply lack a class"
    assert alone.matched_to(dataset.class_names, 3).test.labels.tolist() == [2, 1]


def test_an_evaluations_own_labels_stay_outputs_whatever_the_classes_are_called(tmp_path):
    np.savez(tmp_path / "adversarial.npz", images=IMAGES, labels=LABELS)
    matched = load(tmp_path / "adversarial.npz").matched_to(("1", "2", "3"), 3)
    np.testing.assert_array_equal(matched.test.labels, LABELS)


@pytest.mark.parametrize(("x", "y"), [("{}_images", "{}_labels"), ("{}X", "{}Y"), ("X_{}", "y_{}")])
def test_keys_load_as_medmnist_and_others_spell_them(tmp_path, x, y):
    splits = {"train": slice(3), "val": slice(3, 5), "test": slice(5, 6)}
    arrays = {
        key.format(s): a[rows] for s, rows in splits.items() for key, a in ((x, IMAGES), (y, LABELS[:, None]))
    }
    np.savez(tmp_path / "data.npz", **arrays, x_train_noisy=IMAGES)
    loaded = load(tmp_path / "data.npz").splits.values()
    np.testing.assert_array_equal(np.concatenate([split.images for split in loaded]), IMAGES)
    np.testing.assert_array_equal(np.concatenate([split.labels for split in loaded]), LABELS)


@pytest.mark.parametrize("keys", [("x", "y"), ("images", "labels")])
def test_arrays_without_splits_hold_a_tenth_back(tmp_path, keys):
    np.savez(tmp_path / "data.npz", **dict(zip(keys, (noise(200, 4, 4), np.arange(200) % 2), strict=True)))
    dataset = load(tmp_path / "data.npz", splits=["train"])
    test = load(tmp_path / "data.npz", splits=["test"], trained_on=dataset.sketch).test
    assert 10 < len(test) == 200 - len(dataset.train) < 35


@pytest.mark.parametrize("key", ["x_train", "y_train", "class_names"])
def test_a_header_that_claims_a_huge_array_is_refused(tmp_path, key):
    np.savez(
        tmp_path / "a.npz", **{k: v for k, v in {"x_train": IMAGES, "y_train": LABELS}.items() if k != key}
    )
    with zipfile.ZipFile(tmp_path / "a.npz", "a") as archive, archive.open(f"{key}.npy", "w") as member:
        header = {"descr": "<i8", "fortran_order": False, "shape": (10**13, 5, 7)}
        np.lib.format.write_array_header_1_0(member, header)
    with pytest.raises(ValueError, match=f"{key}.*header claims"):
        load(tmp_path / "a.npz")


@pytest.mark.parametrize("save", [np.savez, np.savez_compressed])
def test_a_flipped_bit_anywhere_gives_the_right_data_or_one_line(tmp_path, save):
    save(tmp_path / "data.npz", x_test=IMAGES, y_test=LABELS)
    content = (tmp_path / "data.npz").read_bytes()
    for place in range(0, len(content), 3):
        damaged = bytearray(content)
        damaged[place] ^= 1 << place % 8
        try:
            test = load(write(tmp_path / f"{place}.npz", bytes(damaged))).test
        except ValueError as error:
            assert f"{place}.npz" in str(error)
        else:
            assert (test.images == IMAGES).all() and (test.labels == LABELS).all()


@pytest.mark.skipif(os.name == "nt", reason="links need a privilege there")
def test_a_link_to_a_file_without_a_suffix_loads(tmp_path):
    with (tmp_path / "3f9a").open("wb") as blob:
        np.savez(blob, x_test=noise(4, 5, 5), y_test=[0, 1, 0, 1])
    (tmp_path / "data.npz").symlink_to("3f9a")
    assert len(load(tmp_path / "data.npz").test) == 4


@pytest.mark.parametrize("white", [1, 255])
def test_floats_that_rounding_left_just_outside_their_range_load_like_clean_ones(tmp_path, white):
    clean = noise(60, 5, 5, 1) / 255
    clean[:, 0, :2, 0] = 0, 1
    for name, images in {"clean": clean, "rounded": clean * (1 + 1e-6) - 1e-7}.items():
        np.savez(tmp_path / name, x=white * images, y=np.arange(60) % 2)
    expected, found = (load(tmp_path / name).train.images for name in ("clean.npz", "rounded.npz"))
    assert (found.min(), found.max()) == (0, 1)
    np.testing.assert_allclose(found, expected, atol=1e-5)
