"""From a name or a path to a dataset."""

import math
import numbers
import os
import re
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any

import numpy as np

from roboc_keras.data import catalog, idx
from roboc_keras.data.cifar import read_cifar
from roboc_keras.data.dataset import SPLITS, Dataset, Split
from roboc_keras.data.paths import FILE_SUFFIXES, read_path
from roboc_keras.data.pools import Source
from roboc_keras.data.selection import Options, select
from roboc_keras.data.shapes import Request
from roboc_keras.data.sketch import Sketch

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
    trained_on: bool | Mapping[str, Any] | None = False,
    hold_back: str = "content",
    max_value: float | None = None,
) -> Dataset:
    """Load a dataset by name, or from a folder, a zip archive, a CSV table or an `.npz`.

    Args:
        name_or_path: "fashion_mnist_sample", a name that tensorflow-datasets knows, or a path.
        data_dir: Where a named set's original archives or prepared data are, or are to be downloaded.
        image_size: `(height, width)` to stretch the images to. By default the data decides.
        channels: 1 for grey or 3 for colour. By default the data decides.
        splits: Which of "train", "validation" and "test" to read. At least one must exist.
        trained_on: The `sketch` of the dataset that trained the model, by which its training images are
            recognised and kept out of "test"; or True if this very data trained it. Data without splits keeps
            a tenth of its images out of "train". Its "test" is then that tenth, and otherwise every image.
        hold_back: How that tenth is chosen. "name" is for runs that were stored without a sketch, and also
            keeps their order of classes, their label numbers and their scale of 16-bit files.
        max_value: The stored value that stands for white, such as 4095. By default the data decides.
    """
    request = Request.of(image_size, channels)
    splits = (splits,) if isinstance(splits, str) else tuple(splits)
    if not splits or not set(splits) <= set(SPLITS):
        raise ValueError(f"splits must be among {SPLITS}, not {splits}.")
    if hold_back not in ("content", "name"):
        raise ValueError(f"hold_back must be 'content' or 'name', not {hold_back!r}.")
    if max_value is not None and not (isinstance(max_value, numbers.Real) and 0 < max_value < math.inf):
        raise ValueError(f"max_value must be a positive number such as 4095, not {max_value!r}.")
    past = Sketch.from_json(trained_on) if isinstance(trained_on, Mapping) else None
    trained_here = past is None and bool(trained_on)
    white = None if max_value is None else float(max_value)
    options = Options(request, splits, trained_here, past or Sketch(), hold_back, white)
    return select(_source(name_or_path, data_dir, options), options)


def _source(name_or_path: str | Path, data_dir: str | Path | None, options: Options) -> Source:
    name = str(name_or_path)
    if not name:
        raise ValueError(f"The dataset is an empty string. Give a name, such as {SAMPLE}, or a path.")
    path = Path(name).expanduser()
    built_in = isinstance(name_or_path, str) and name in (SAMPLE, *catalog.CLASSICS)
    if not built_in and path.exists():
        return read_path(path, options)
    if not built_in and (isinstance(name_or_path, Path) or not _could_be_name(name)):
        raise FileNotFoundError(f"There is no folder or file {path.absolute()}.")

    folder = None if data_dir is None else Path(data_dir).expanduser().absolute()
    if folder and folder.is_file():
        raise NotADirectoryError(
            f"data_dir must be a folder, but {folder} is a file. Give the folder it is in."
        )
    if built_in:
        wanted = [split for split in ("train", "test") if split in options.splits]
        if not wanted:
            raise ValueError(f"{name} has no validation split, only train, test.")
        if source := _read_sample(wanted) if name == SAMPLE else _read_archives(name, folder, wanted):
            return source
    return catalog.read_catalog(name, folder)


def _could_be_name(text: str) -> bool:
    """Names look like `svhn_cropped`, `emnist/letters` or `imagenette/160px-v2:1.0.0`."""
    shaped = re.fullmatch(r"(\w[\w -]*)(/[\w.+-]+)?(:[\d.*]+)?", text)
    is_file = text.lower().endswith(FILE_SUFFIXES)
    return shaped is not None and not is_file and not Path(shaped[1]).is_dir()


def _read_sample(splits: Collection[str]) -> Source:
    with np.load(Path(__file__).parent / "sample" / "fashion_mnist.npz") as arrays:
        found = {
            split: Split(arrays[f"x_{split}"], arrays[f"y_{split}"].astype(np.int64)) for split in splits
        }
    return Source.in_memory(SAMPLE, found, idx.CLASS_NAMES["fashion_mnist"])


def _read_archives(name: str, data_dir: Path | None, splits: Collection[str]) -> Source | None:
    """The set from its original files, if they are there. TFDS would refuse a repacked copy of them."""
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
