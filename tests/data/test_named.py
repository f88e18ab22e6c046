"""Named datasets: the sample, the original archives and tensorflow-datasets."""

import gzip
import io
import os
import pickle
import shutil
import socket
import tarfile
import threading
from pathlib import Path

import numpy as np
import pytest
import requests

from roboc_keras.data import catalog, idx, load, lookup
from tests.data.support import idx_files, noise, write

DEBIAN = lookup.DEBIAN_FOLDER
needs_debian = pytest.mark.skipif(not DEBIAN.is_dir(), reason="needs Debian's dataset-fashion-mnist")


def test_the_sample_is_small_and_has_every_class():
    dataset = load("fashion_mnist_sample")
    assert (dataset.train.images.shape, dataset.test.images.shape) == ((5000, 28, 28, 1), (1000, 28, 28, 1))
    assert dataset.class_names[dataset.test.labels[0]] == "Ankle boot"
    assert np.bincount(dataset.test.labels).min() > 80
    assert sum(path.stat().st_size for path in Path(lookup.__file__).parent.glob("sample/*")) < 3_000_000


def test_a_named_set_is_converted_on_request():
    grey, colour = (load("fashion_mnist_sample", splits=["test"], channels=count) for count in (1, 3))
    assert colour.train is None
    np.testing.assert_array_equal(colour.test.images, grey.test.images.repeat(3, axis=3))


@needs_debian
def test_debians_package_loads_without_tfds_and_begins_with_the_sample(monkeypatch):
    monkeypatch.setattr(lookup, "DEBIAN_FOLDER", DEBIAN)
    monkeypatch.delattr(catalog, "_builder")
    dataset, sample = load("fashion_mnist"), load("fashion_mnist_sample")
    assert (len(dataset.train), len(dataset.test)) == (60_000, 10_000)
    for name, split in sample.splits.items():
        np.testing.assert_array_equal(dataset.splits[name].images[: len(split)], split.images)
        np.testing.assert_array_equal(dataset.splits[name].labels[: len(split)], split.labels)


@needs_debian
def test_mnist_and_fashion_mnist_are_not_taken_for_each_other(shared_data, tmp_path, monkeypatch):
    assert load("mnist", data_dir=shared_data, splits=["test"]).test.labels[:3].tolist() == [7, 2, 1]
    with pytest.raises(ValueError, match="belongs to mnist, not fashion_mnist"):
        load("fashion_mnist", data_dir=shared_data / "mnist")
    (mixed := tmp_path / "mixed").mkdir()
    shutil.copy(shared_data / "mnist/t10k-labels-idx1-ubyte.gz", mixed)
    shutil.copy(DEBIAN / "t10k-images-idx3-ubyte.gz", mixed)
    with pytest.raises(ValueError, match="belongs to fashion_mnist, not mnist"):
        load("mnist", data_dir=mixed, splits=["test"])
    monkeypatch.setattr(lookup, "DEBIAN_FOLDER", DEBIAN)
    assert load("fashion_mnist", data_dir=shared_data / "mnist", splits=["test"]).test.labels[0] == 9


@pytest.mark.parametrize(
    "form",
    [
        {},
        {"pack": bytes},
        {"pack": bytes, "rename": str},
        {"pack": bytes, "rename": lambda stem: stem.replace("-idx", ".idx")},
        {"rename": lambda stem: f"MNIST/raw/{stem}.gz"},
    ],
)
def test_idx_files_load_as_browsers_leave_them(tmp_path, form):
    images, labels = idx_files(tmp_path, **form)
    with pytest.warns(UserWarning, match="differs from the published mnist"):
        test = load("mnist", data_dir=tmp_path).test
    np.testing.assert_array_equal(test.images, images)
    np.testing.assert_array_equal(test.labels, labels)


@pytest.mark.parametrize(
    "pack", [lambda data: gzip.compress(data)[:-9], lambda data: data[:-1], lambda _: b""]
)
def test_a_damaged_idx_file_is_named(tmp_path, pack):
    idx_files(tmp_path, pack=pack)
    with pytest.raises(ValueError, match=r"ubyte\.gz is not a whole IDX file"):
        load("mnist", data_dir=tmp_path)


CIFAR_IMAGES, CIFAR_LABELS = noise(10, 32, 32, 3), np.arange(10)
PLANES = CIFAR_IMAGES.transpose(0, 3, 1, 2).reshape(10, -1)
NAMES = list("abcdefghij")


def cifar_files(name, binary):
    fine = "fine_" * (name == "cifar100")
    if binary:
        batch = (
            np.column_stack([*[CIFAR_LABELS * 0] * bool(fine), CIFAR_LABELS, PLANES]).astype("u1").tobytes()
        )
        names = "\n".join([*NAMES, ""]).encode()
    else:
        batch = pickle.dumps({"data": PLANES, f"{fine}labels": CIFAR_LABELS.tolist()}, protocol=3)
        names = pickle.dumps({f"{fine}label_names": NAMES}, protocol=3)
    batches = ["train", "test"] if fine else [*(f"data_batch_{n}" for n in range(1, 6)), "test_batch"]
    meta = ("fine_label_names.txt" if binary else "meta") if fine else "batches.meta" + ".txt" * binary
    return {file + ".bin" * binary: batch for file in batches} | {meta: names}


def pack(path, files):
    with tarfile.open(path, "w:gz") as archive:
        for name, content in files.items():
            member = tarfile.TarInfo(f"cifar-10-batches-bin/{name}")
            member.size = len(content)
            archive.addfile(member, io.BytesIO(content))


@pytest.mark.parametrize("binary", [True, False])
@pytest.mark.parametrize("name", ["cifar10", "cifar100"])
def test_original_cifar_archives_load(tmp_path, name, binary):
    pack(tmp_path / f"cifar-{name[5:]}-{'binary' if binary else 'python'}.tar.gz", cifar_files(name, binary))
    dataset = load(name, data_dir=tmp_path)
    assert (dataset.class_names, len(dataset.train)) == (tuple(NAMES), 50 if name == "cifar10" else 10)
    np.testing.assert_array_equal(dataset.test.images, CIFAR_IMAGES)
    np.testing.assert_array_equal(dataset.test.labels, CIFAR_LABELS)


def test_unpacked_cifar_loads_as_python_2_pickled_it(tmp_path):
    def string(content):
        return b"T" + len(content).to_bytes(4, "little") + content

    dtype = b"cnumpy\ndtype\nU\x02u1K\x00K\x01\x87R(K\x03U\x01|NNNJ\xff\xff\xff\xffJ\xff\xff\xff\xffK\x00tb"
    array = b"cnumpy.core.multiarray\n_reconstruct\ncnumpy\nndarray\nK\x00\x85U\x01b\x87R"
    array += b"(K\x01K\x01M\x00\x0c\x86" + dtype + b"\x89" + string(PLANES[0].tobytes()) + b"tb"
    batch = b"\x80\x02}(" + string(b"data") + array + string(b"labels") + b"]K\x07au."
    for name, content in (cifar_files("cifar10", False) | {"test_batch": batch}).items():
        write(tmp_path / "cifar-10-batches-py" / name, content)
    test = load("cifar10", data_dir=tmp_path).test
    np.testing.assert_array_equal(test.images, CIFAR_IMAGES[:1])
    assert test.labels.tolist() == [7]


def test_a_pickle_cannot_run_code(tmp_path):
    class MakesFolder:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "ran"),)

    files = cifar_files("cifar10", False) | {"batches.meta": pickle.dumps(MakesFolder())}
    pack(tmp_path / "cifar-10-python.tar.gz", files)
    with pytest.raises(ValueError, match="mkdir"):
        load("cifar10", data_dir=tmp_path)
    assert not (tmp_path / "ran").exists()


def test_a_truncated_cifar_archive_is_named(tmp_path):
    pack(path := tmp_path / "cifar-10-binary.tar.gz", cifar_files("cifar10", True))
    os.truncate(path, 5000)
    with pytest.raises(ValueError, match=r"binary\.tar\.gz is not a whole cifar10"):
        load("cifar10", data_dir=tmp_path)


def test_a_download_through_tfds_keeps_the_original_order_and_then_needs_no_network(
    tmp_path, monkeypatch, look_ups
):
    import tensorflow_datasets as tfds

    for name, content in cifar_files("cifar10", True).items():
        write(tmp_path / "server/cifar-10-batches-bin" / name, content)
    with monkeypatch.context() as online:
        online.setattr(catalog, "_reachable", lambda _: True)
        online.setattr(tfds.download.DownloadManager, "download_and_extract", lambda *_: tmp_path / "server")
        test = load("cifar10", data_dir=tmp_path / "tfds", splits=["test"]).test
    np.testing.assert_array_equal(test.images, CIFAR_IMAGES)
    np.testing.assert_array_equal(test.labels, CIFAR_LABELS)
    dataset = load("cifar10", data_dir=tmp_path / "tfds", splits=["train"])
    assert (dataset.class_names, look_ups) == (tuple(NAMES), [])
    np.testing.assert_array_equal(dataset.train.images, np.tile(CIFAR_IMAGES, (5, 1, 1, 1)))


@pytest.mark.parametrize("file_format", ["tfrecord", "array_record"])
def test_any_prepared_image_set_loads(tmp_path, look_ups, file_format):
    import tensorflow_datasets as tfds

    if file_format == "array_record":
        pytest.importorskip("array_record", reason="tensorflow-datasets installs it on Linux alone")

    with tfds.core.registered.skip_registration():

        class Shades(tfds.core.GeneratorBasedBuilder):
            VERSION = tfds.core.Version("1.0.0")

            def _info(self):
                features = {
                    "photo": tfds.features.Image(),
                    "shade": tfds.features.ClassLabel(names=["a", "b"]),
                }
                return self.dataset_info_from_configs(
                    features=tfds.features.FeaturesDict(features), supervised_keys=("photo", "shade")
                )

            def _split_generators(self, _):
                labels = {"train": [0, 1, 1], "val": [1], "test": [-1]}
                return {split: self._generate_examples(labels[split]) for split in labels}

            def _generate_examples(self, labels):
                for index, label in enumerate(labels):
                    yield index, {"photo": np.full((4 + index, 6, 3), label + 1, np.uint8), "shade": label}

    Shades(data_dir=tmp_path, file_format=file_format).download_and_prepare()
    dataset = load("shades", data_dir=tmp_path)
    assert (dataset.image_shape, dataset.class_names, dataset.test, look_ups) == (
        (5, 6, 3),
        ("a", "b"),
        None,
        [],
    )
    np.testing.assert_array_equal(dataset.train.images[:, 0, 0, 0], dataset.train.labels + 1)
    assert dataset.validation.labels.tolist() == [1]
    os.truncate(next(tmp_path.glob("shades/*/*-train.*")), 0)
    with pytest.raises(ValueError, match="Cannot read the train split"):
        load("shades", data_dir=tmp_path, image_size=2)


@pytest.mark.parametrize(
    ("name", "files"),
    [
        ("mnist", [f"{stem}.gz" for stems in idx.FILES.values() for stem in stems]),
        ("fashion_mnist", ["t10k-labels-idx1-ubyte.gz", "dataset-fashion-mnist"]),
        ("cifar100", ["cifar-100-binary.tar.gz"]),
        ("svhn_cropped", ["train_32x32.mat"]),
    ],
)
def test_offline_the_error_says_which_files_to_put_where(tmp_path, name, files):
    with pytest.raises(OSError, match="cannot be downloaded") as error:
        load(name, data_dir=tmp_path)
    assert all(part in str(error.value) for part in (*files, str(tmp_path)))
    assert "\n" not in str(error.value)


@pytest.mark.parametrize("status", [200, 403])
def test_only_a_good_answer_counts_as_a_network(monkeypatch, status):
    response = requests.Response()
    response.status_code, response.raw = status, io.BytesIO()
    monkeypatch.setattr(requests, "get", lambda *_, **__: response)
    assert catalog._reachable("a file") == (status == 200)


def test_a_look_up_that_hangs_is_given_up(tmp_path, monkeypatch):
    released = threading.Event()
    monkeypatch.setattr(socket, "getaddrinfo", lambda *_, **__: released.wait() and [])
    monkeypatch.setattr(catalog, "PATIENCE_SECONDS", 0.3)
    with pytest.raises(OSError, match="cannot be downloaded"):
        load("cifar10", data_dir=tmp_path)
    released.set()


@pytest.mark.parametrize(
    ("name", "options", "message"),
    [
        ("fashion-mnist", {}, "Did you mean 'fashion_mnist'"),
        ("CIFAR10", {}, "Did you mean 'cifar10'"),
        ("zzzzzz", {}, "Try one of mnist"),
        ("imdb_reviews", {}, "not a set of images"),
        ("emnist/nonsense", {}, "cannot open 'emnist/nonsense'"),
        ("./no/such/folder", {}, "no folder or file"),
        ("missing.npz", {}, "no folder or file"),
        ("huggingface:mnist", {}, "no folder or file"),
        ("", {}, "empty"),
        (__file__, {}, "neither a folder nor an .npz"),
        ("mnist", {"data_dir": __file__}, "must be a folder"),
        ("mnist", {"splits": ["dev"]}, "splits must be"),
        ("mnist", {"splits": ["validation"]}, "no validation split"),
        ("mnist", {"image_size": (0, 3)}, "image_size must be"),
        ("mnist", {"image_size": 10_000}, "limit of 80,000,000"),
        ("mnist", {"channels": 0}, "channels must be"),
        ("mnist", {"max_value": 0}, "max_value must be"),
        ("mnist", {"hold_back": "size"}, "hold_back must be"),
    ],
)
def test_a_wrong_request_fails_in_one_line_and_offline(tmp_path, look_ups, name, options, message):
    with pytest.raises((ValueError, OSError), match=message) as error:
        load(name, **{"data_dir": tmp_path} | options)
    assert "\n" not in str(error.value)
    assert look_ups == []
