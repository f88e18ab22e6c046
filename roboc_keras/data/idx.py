"""MNIST and Fashion-MNIST from their original IDX files, which have the same names in both sets."""

import math
import warnings
from collections.abc import Collection, Sequence
from pathlib import Path

import numpy as np
from isal import igzip, isal_zlib

from roboc_keras.data.dataset import Split
from roboc_keras.data.pools import Source

CLASS_NAMES = {
    "mnist": tuple("0123456789"),
    "fashion_mnist": (
        *("T-shirt/top", "Trouser", "Pullover", "Dress", "Coat"),
        *("Sandal", "Shirt", "Sneaker", "Bag", "Ankle boot"),
    ),
}
FILES = {
    "train": ("train-images-idx3-ubyte", "train-labels-idx1-ubyte"),
    "test": ("t10k-images-idx3-ubyte", "t10k-labels-idx1-ubyte"),
}
# CRC-32 of each file once unpacked, which is the same however it was compressed.
_OWNERS = {
    **dict.fromkeys((0xE9F4D8B3, 0xE0CB4AD2, 0x91373BDF, 0x4AB9EFF9), "mnist"),
    **dict.fromkeys((0xB4F29F28, 0x741A4657, 0x678FE0B1, 0x80142C1F), "fashion_mnist"),
}


class OtherDatasetError(ValueError):
    """The files are MNIST's where Fashion-MNIST was asked for, or the reverse."""


def read_idx(name: str, folders: Sequence[Path], splits: Collection[str]) -> Source | None:
    """The dataset from the first of `folders` that has its files, or None."""
    wanted = {split: stems for split, stems in FILES.items() if split in splits}
    mistaken = None
    for folder in folders:
        paths = {
            split: [path for stem in stems for path in _find(folder, stem)] for split, stems in wanted.items()
        }
        if all(len(pair) == 2 for pair in paths.values()):
            try:
                found = {split: _read_split(name, *pair) for split, pair in paths.items()}
                return Source.in_memory(name, found, CLASS_NAMES[name])
            except OtherDatasetError as error:
                mistaken = error
    if mistaken:
        raise mistaken
    return None


def _find(folder: Path, stem: str) -> list[Path]:
    spellings = (f"{stem}.gz", stem, stem.replace("-idx", ".idx"))
    return [folder / spelling for spelling in spellings if (folder / spelling).is_file()][:1]


def _read_split(name: str, images_path: Path, labels_path: Path) -> Split:
    labels, images = _read_array(name, labels_path, rank=1), _read_array(name, images_path, rank=3)
    if len(images) != len(labels) or not len(labels) or labels.max() > 9:
        raise ValueError(f"{labels_path} does not hold a label from 0 to 9 for each image of {images_path}.")
    return Split(images[..., None], labels.astype(np.int64))


def _read_array(name: str, path: Path, rank: int) -> np.ndarray:
    content = path.read_bytes()
    try:
        # Browsers unpack these files as they download them, and some keep the `.gz`.
        if content.startswith(b"\x1f\x8b"):
            content = igzip.decompress(content)
        magic, *shape = np.frombuffer(content, ">u4", 1 + rank).tolist()
        array = np.frombuffer(content, np.uint8, offset=4 + 4 * rank)
        if magic != 0x800 + rank or array.size != math.prod(shape):
            raise ValueError("its header does not describe its content")
    except (OSError, EOFError, ValueError, isal_zlib.error) as error:  # type: ignore[misc]
        raise ValueError(f"{path} is not a whole IDX file ({error}). Download it again.") from error
    owner = _OWNERS.get(isal_zlib.crc32(content))
    if owner is None:
        warnings.warn(f"{path} differs from the published {name}; using it as it is.", stacklevel=1)
    elif owner != name:
        raise OtherDatasetError(
            f"{path} belongs to {owner}, not {name}; the two sets use the same file names. "
            f"Ask for {owner}, or give a data_dir that holds {name}."
        )
    return array.reshape(shape)
