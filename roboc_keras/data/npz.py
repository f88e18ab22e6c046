"""A dataset from an `.npz` with Keras's keys, read a chunk at a time."""

import math
import zipfile
import zlib
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from pathlib import Path

import numpy as np
from numpy.lib import format as npy

from roboc_keras.data.batches import converted
from roboc_keras.data.cache import cached, stamp
from roboc_keras.data.dataset import Dataset, Split, sources
from roboc_keras.data.images import check_pixels
from roboc_keras.data.names import listed, normalised
from roboc_keras.data.shapes import Request, chunk_rows
from roboc_keras.inputs import checked

MAX_CLASSES = 1_000_000
_KEYS = {
    "train": [("x_train", "y_train")],
    "validation": [(f"x_{word}", f"y_{word}") for word in ("val", "valid", "validation")],
    "test": [("x_test", "y_test"), ("images", "labels")],  # The second pair is an evaluation's output.
}


def read_npz(path: Path, request: Request, splits: Collection[str]) -> Dataset:
    if not zipfile.is_zipfile(path):
        raise ValueError(f"{path} is not an .npz file, or is cut short. Write it with `numpy.savez`.")
    with np.load(path, allow_pickle=False) as file:
        spelt = {key.lower(): key for key in file.files}
        keys = {}
        for split, pairs in _KEYS.items():
            for images_key, labels_key in pairs:
                if images_key in spelt and split not in keys:
                    if labels_key in spelt:
                        keys[split] = spelt[images_key], spelt[labels_key]
                    elif split in splits:
                        raise ValueError(f"{path} has {images_key} but no {labels_key}.")
        if not keys:
            raise ValueError(
                f"{path} holds {listed(file.files)}, but needs x_train and y_train, or x_test and y_test."
            )
        wanted = sources(str(path), splits, keys)
        images = {split: _Images(path, file.zip, key) for split, (key, _) in keys.items()}
        labels, classes, names = _read_labels(path, file, {s: (keys[s][1], images[s].count) for s in keys})
        shape = request.shape(lambda: next(iter(images.values())).shape)
        found = {split: Split(images[source].load(shape), labels[source]) for split, source in wanted.items()}
    return Dataset.of(str(path), found, classes, names)


class _Images:
    """One array of images inside the archive. Only its header is read until `load`."""

    def __init__(self, path: Path, archive: zipfile.ZipFile, key: str) -> None:
        self.path, self.archive, self.key = path, archive, key
        with _blaming(path, key), archive.open(f"{key}.npy") as member:
            old = npy.read_magic(member) == (1, 0)
            header = npy.read_array_header_1_0(member) if old else npy.read_array_header_2_0(member)
            self.stored_shape, self.fortran_order, self.dtype = header
            self.offset = member.tell()
            if (
                self.dtype.kind not in "biuf"
                or len(self.stored_shape) not in (3, 4)
                or 0 in self.stored_shape
            ):
                raise ValueError(
                    f"images must be numbers of shape (N, H, W) or (N, H, W, C), but these are {self.dtype} "
                    f"of shape {self.stored_shape}."
                )
            self.count, *self.shape = _channels_last(np.broadcast_to(False, self.stored_shape)).shape
            check_pixels(self.shape[0], self.shape[1], "each image")

    def load(self, shape: tuple[int, int, int]) -> np.ndarray:
        def chunks() -> Iterator[np.ndarray]:
            with _blaming(self.path, self.key):
                for chunk in self._stored_chunks():
                    yield from converted(_as_stored_pixels(_channels_last(chunk)), shape)

        return cached((str(self.path), self.key, shape), stamp(self.path), self.count, chunks)

    def _stored_chunks(self) -> Iterator[np.ndarray]:
        # In Fortran order each image is spread over the whole array.
        rows = self.count if self.fortran_order else chunk_rows(self.shape)
        with self.archive.open(f"{self.key}.npy") as member:
            member.read(self.offset)
            for start in range(0, self.count, rows):
                shape = (min(rows, self.count - start), *self.stored_shape[1:])
                values = np.frombuffer(member.read(math.prod(shape) * self.dtype.itemsize), self.dtype)
                yield values.reshape(shape, order="F" if self.fortran_order else "C")


def _channels_last(images: np.ndarray) -> np.ndarray:
    if images.ndim == 3:
        return images[..., None]
    return np.moveaxis(images, 1, 3) if images.shape[1] in (1, 3) and images.shape[3] > 4 else images


def _as_stored_pixels(images: np.ndarray) -> np.ndarray:
    """Integers are levels from 0 to 255; floats and booleans lie in [0, 1]."""
    if images.dtype.kind in "fb":
        return checked(images, np.zeros(len(images)))[0].astype(np.float32, copy=False)
    if images.dtype != np.uint8 and (images.min() < 0 or images.max() > 255):
        raise ValueError(
            f"integer images must lie in 0 to 255, but some run from {images.min()} to {images.max()}. "
            "Store them as floats in [0, 1]."
        )
    return images.astype(np.uint8, copy=False)


def _read_labels(
    path: Path, file: np.lib.npyio.NpzFile, keys: dict[str, tuple[str, int]]
) -> tuple[dict[str, np.ndarray], int, list[str] | None]:
    """Each split's labels, and the count and names of the classes, given each split's key and length."""
    stored = {}
    for split, (key, _) in keys.items():
        with _blaming(path, key):
            stored[split] = file[key]
    words = {s: [*map(_text, values.flat)] for s, values in stored.items() if values.dtype.kind in "SU"}
    with _blaming(path, "class_names"):
        names = [*map(_text, file["class_names"].flat)] if "class_names" in file.files else None
        if names and len(set(names)) < len(names):
            raise ValueError("two classes have the same name.")
    names = names or sorted(set().union(*words.values())) or None
    index = {name: label for label, name in enumerate(names or ())}

    labels, classes = {}, len(index)
    for split, (key, count) in keys.items():
        with _blaming(path, key):
            values = stored[split]
            if split in words:
                if strangers := set(words[split]) - index.keys():
                    raise ValueError(f"{listed(sorted(strangers))} is not in class_names.")
                values = np.array([index[word] for word in words[split]])
            labels[split] = checked(np.broadcast_to(np.uint8(0), (count, 1, 1, 1)), values, allow_uint8=True)[
                1
            ]
            classes = max(classes, int(labels[split].max()) + 1, *values.shape[1:])
            if classes > (most := len(index) or MAX_CLASSES):
                raise ValueError(f"the labels need {classes:,} classes, but there can be at most {most:,}.")
    return labels, classes, names


def _text(name: object) -> str:
    return normalised(name.decode() if isinstance(name, bytes) else str(name))


@contextmanager
def _blaming(path: Path, key: str) -> Iterator[None]:
    try:
        yield
    except (ValueError, EOFError, KeyError, zipfile.BadZipFile, zlib.error) as error:
        raise ValueError(f"Cannot use {key} in {path}: {error}") from error
