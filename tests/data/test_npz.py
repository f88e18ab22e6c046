import tracemalloc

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
        *(IMAGES, IMAGES[..., 0], IMAGES.astype(np.int64), IMAGES / 255, (IMAGES / 255).astype(">f4")),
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
