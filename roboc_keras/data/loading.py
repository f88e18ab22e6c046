"""From a name or a path to a dataset."""

import hashlib
import os
import re
from collections.abc import Collection
from pathlib import Path

import numpy as np

from roboc_keras.data import catalog, idx
from roboc_keras.data.batches import converted
from roboc_keras.data.cache import cached
from roboc_keras.data.cifar import read_cifar
from roboc_keras.data.dataset import SPLITS, Dataset, Split, sources
from roboc_keras.data.folders import read_folders
from roboc_keras.data.npz import read_npz
from roboc_keras.data.shapes import Request

SAMPLE = "fashion_mnist_sample"
DEBIAN_FOLDER = Path("/usr/share/datasets/fashion-mnist")
_TORCHVISION_FOLDERS = {"mnist": "MNIST/raw", "fashion_mnist": "FashionMNIST/raw"}


def load(
    name_or_path: str | Path,
    *,
    data_dir: str | Path | None = None,
    image_size: tuple[int, int] | int | None = None,
    channels: int | None = None,
    splits: Collection[str] = SPLITS,
    trained_on: bool = False,
) -> Dataset:
    """Load a dataset by name, from a folder of class folders, or from an `.npz`.

    Args:
        name_or_path: "fashion_mnist_sample", a name that tensorflow-datasets knows, or a path.
        data_dir: Where a named set's original archives or prepared data are, or are to be downloaded.
        image_size: `(height, width)` to stretch the images to. By default the data decides.
        channels: 1 for grey or 3 for colour. By default the data decides.
        splits: Which of "train", "validation" and "test" to read. At least one must exist.
        trained_on: Whether the model to be tested was trained on this data. A folder without splits keeps a
            tenth of its images out of "train"; its "test" is then that tenth, and otherwise every image.
    """
    request = Request.of(image_size, channels)
    splits = (splits,) if isinstance(splits, str) else tuple(splits)
    if not splits or not set(splits) <= set(SPLITS):
        raise ValueError(f"splits must be among {SPLITS}, not {splits}.")
    name = str(name_or_path)
    if not name:
        raise ValueError(f"The dataset is an empty string. Give a name, such as {SAMPLE}, or a path.")
    path = Path(name).expanduser()
    built_in = isinstance(name_or_path, str) and name in (SAMPLE, *catalog.CLASSICS)
    if not built_in and path.exists():
        path = path.resolve()
        if path.is_dir():
            return read_folders(path, request, splits, trained_on)
        if path.suffix.lower() != ".npz":
            raise ValueError(f"{path} is neither a folder nor an .npz file. If it is an archive, unpack it.")
        return read_npz(path, request, splits)
    if not built_in and (isinstance(name_or_path, Path) or not _could_be_name(name)):
        raise FileNotFoundError(f"There is no folder or file {path.absolute()}.")

    folder = None if data_dir is None else Path(data_dir).expanduser().absolute()
    if folder and folder.is_file():
        raise NotADirectoryError(
            f"data_dir must be a folder, but {folder} is a file. Give the folder it is in."
        )
    if built_in:
        wanted = sources(name, splits, ("train", "test"))
        if dataset := _read_sample(wanted) if name == SAMPLE else _read_archives(name, folder, wanted):
            return _converted(dataset, request)
    return catalog.read_catalog(name, folder, request, splits)


def _could_be_name(text: str) -> bool:
    """Names look like `svhn_cropped`, `emnist/letters` or `imagenette/160px-v2:1.0.0`."""
    shaped = re.fullmatch(r"(\w[\w -]*)(/[\w.+-]+)?(:[\d.*]+)?", text)
    return shaped is not None and not text.lower().endswith(".npz") and not Path(shaped[1]).is_dir()


def _read_sample(splits: Collection[str]) -> Dataset:
    with np.load(Path(__file__).parent / "sample" / "fashion_mnist.npz") as arrays:
        found = {
            split: Split(arrays[f"x_{split}"], arrays[f"y_{split}"].astype(np.int64)) for split in splits
        }
    return Dataset.of(SAMPLE, found, 10, idx.CLASS_NAMES["fashion_mnist"])


def _read_archives(name: str, data_dir: Path | None, splits: Collection[str]) -> Dataset | None:
    """The original files need neither the network nor TFDS, whose checksums would refuse a repacked copy."""
    root = data_dir or Path(os.environ.get("TFDS_DATA_DIR") or Path.home() / "tensorflow_datasets")
    folders = [root, root / name, root / "downloads" / "manual"]
    if name not in idx.CLASS_NAMES:
        return read_cifar(name, folders, splits)
    folders += [root / _TORCHVISION_FOLDERS[name], *([DEBIAN_FOLDER] if name == "fashion_mnist" else [])]
    try:
        return idx.read_idx(name, folders, splits)
    except idx.OtherDatasetError:
        if catalog.is_prepared(name, data_dir):
            return None
        raise


def _converted(dataset: Dataset, request: Request) -> Dataset:
    shape = request.shape(lambda: dataset.image_shape)
    if shape == dataset.image_shape:
        return dataset

    def convert(name: str, split: Split) -> Split:
        state = hashlib.sha256(np.ascontiguousarray(split.images).data).hexdigest()
        images = cached(
            (dataset.name, name, shape), state, len(split), lambda: converted(split.images, shape)
        )
        return Split(images, split.labels)

    found = {name: convert(name, split) for name, split in dataset.splits.items()}
    return Dataset.of(dataset.name, found, dataset.classes, dataset.class_names)
