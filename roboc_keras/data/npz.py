"""A dataset from an `.npz`, read a chunk at a time."""

import dataclasses
import math
import tokenize
import zipfile
import zlib
from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import IO

import numpy as np
from numpy.lib import format as npy

from roboc_keras.arrays import read_header
from roboc_keras.data import split_names
from roboc_keras.data.cache import stamp
from roboc_keras.data.dataset import SPLITS
from roboc_keras.data.images import check_pixels
from roboc_keras.data.names import in_order, listed, normalised
from roboc_keras.data.pools import UNSPLIT, ArrayPool, Source
from roboc_keras.data.tree import opened_zip
from roboc_keras.inputs import checked_labels

MAX_CLASSES = 1_000_000
MAX_IMAGES = 20_000_000
MAX_WHOLE_BYTES = 2**32  # Of an array that cannot be read in chunks.
MAX_IMAGE_VALUES = 320_000_000
_IMAGE_WORDS = frozenset({"x", "image", "images", "img", "imgs", "data"})
_LABEL_WORDS = frozenset({"y", "label", "labels", "target", "targets"})
_DAMAGE = (
    *(ValueError, EOFError, KeyError, OSError, RuntimeError, SyntaxError),
    *(zipfile.BadZipFile, zlib.error, tokenize.TokenError),
)


def read_npz(path: Path, splits: Collection[str], legacy: bool) -> Source:
    with opened_zip(path) as archive:
        stored = [name.removesuffix(".npy") for name in archive.namelist() if name.endswith(".npy")]
    keys = _paired_keys(path, stored, splits)
    pools = {split: _Images(_Array(path, key)) for split, (key, _) in keys.items()}
    labels = {split: _Array(path, key) for split, (_, key) in keys.items()}
    names = _class_names(_Array(path, "class_names")) if "class_names" in stored else None
    classes, names = _read_labels(pools, labels, names, legacy)

    # Labels 1 to 10 become 0 to 9, but only in data to train on: a test split may simply lack a class.
    is_one_hot = any(math.prod(array.shape[1:]) > 1 for array in labels.values())
    if not (names or legacy or is_one_hot) and pools.keys() & {"train", UNSPLIT}:
        used = np.unique(np.concatenate([pool.labels for pool in pools.values()]))
        if len(used) < classes:
            classes, names = len(used), [str(label) for label in used]
            for pool in pools.values():
                pool.labels = np.searchsorted(used, pool.labels)
    source = Source.opened(str(path), pools, classes, names)
    return dataclasses.replace(source, labels_are_outputs=path.name == "adversarial.npz" and not names)


def _keys_of(role: frozenset[str], path: Path, stored: Sequence[str]) -> dict[str, str]:
    """Each split's array of images or of labels: `x_train` or `train_images`, but not `x_train_noisy`."""
    candidates = {}
    for key in stored:
        words = set(split_names.words(key))
        holds = _LABEL_WORDS if words & _LABEL_WORDS else _IMAGE_WORDS
        meaning = split_names.parsed(key)
        if meaning and holds == role and words & role and role.issuperset(meaning.rest):
            candidates[key] = meaning
    plain = [key for key in stored if key.lower() in role]
    found = split_names.assigned(candidates, f"{path} has two arrays")
    return found or ({UNSPLIT: plain[0]} if len(plain) == 1 else {})


def _paired_keys(path: Path, stored: Sequence[str], wanted: Collection[str]) -> dict[str, tuple[str, str]]:
    images, labels = (_keys_of(role, path, stored) for role in (_IMAGE_WORDS, _LABEL_WORDS))
    spelt = {key.lower(): key for key in stored}
    # These are the keys of an evaluation's adversarial.npz, whose images are all test images.
    if "test" in wanted and "test" not in images and {"images", "labels"} <= spelt.keys():
        images.pop(UNSPLIT, None)
        images["test"], labels["test"] = spelt["images"], spelt["labels"]
    for split, key in images.items():
        if split in wanted and split not in labels:
            raise ValueError(f"{path} has {key} but no y_{split}, which would hold its labels.")
    if paired := {s: (images[s], labels[s]) for s in (*SPLITS, UNSPLIT) if s in images and s in labels}:
        return paired
    raise ValueError(f"{path} holds {listed(stored)}, but needs x_train and y_train, or x_test and y_test.")


class _Array:
    """One array inside the archive. At first only its header is read, and checked against its size."""

    def __init__(self, path: Path, key: str) -> None:
        self.path, self.key = path, key
        with self._opened() as (member, size):
            self.shape, self.fortran_order, self.dtype = read_header(member, size)
            self.offset = member.tell()

    def __str__(self) -> str:
        return f"{self.key} in {self.path}"

    def whole(self) -> np.ndarray:
        with self._opened() as (member, _):
            if math.prod(self.shape) * self.dtype.itemsize > MAX_WHOLE_BYTES:
                raise ValueError(
                    f"it must be read whole, but is over the limit of {MAX_WHOLE_BYTES:,} bytes."
                )
            return npy.read_array(member)

    def chunks(self, rows: int) -> Iterator[np.ndarray]:
        if self.fortran_order:  # Each image is spread over the whole array.
            yield self.whole()
            return
        with self._opened() as (member, _):
            member.read(self.offset)
            for start in range(0, self.shape[0], rows):
                shape = (min(rows, self.shape[0] - start), *self.shape[1:])
                content = member.read(math.prod(shape) * self.dtype.itemsize)
                yield np.frombuffer(content, self.dtype).reshape(shape)

    @contextmanager
    def _opened(self) -> Iterator[tuple[IO[bytes], int]]:
        with self.blamed(), zipfile.ZipFile(self.path) as archive, archive.open(f"{self.key}.npy") as member:
            yield member, archive.getinfo(f"{self.key}.npy").file_size

    @contextmanager
    def blamed(self) -> Iterator[None]:
        try:
            yield
        except _DAMAGE as error:
            raise ValueError(f"Cannot use {self}: {error}") from error


class _Images(ArrayPool):
    def __init__(self, array: _Array) -> None:
        self.array, self.identity, self.state = array, (str(array.path), array.key), stamp(array.path)
        with array.blamed():
            if array.dtype.kind not in "biuf" or len(array.shape) not in (3, 4) or 0 in array.shape:
                raise ValueError(
                    f"images must be numbers of shape (N, H, W) or (N, H, W, C), but these are {array.dtype} "
                    f"of shape {array.shape}."
                )
            self.count, *self.shape = _channels_last(np.broadcast_to(False, array.shape)).shape
            check_pixels(self.shape[0], self.shape[1], "each image")
            if self.count > MAX_IMAGES or math.prod(self.shape) > MAX_IMAGE_VALUES:
                raise ValueError(
                    f"it is over the limit of {MAX_IMAGES:,} images, or {MAX_IMAGE_VALUES:,} values in each."
                )

    def __str__(self) -> str:
        return str(self.array)

    def natural_shape(self) -> Sequence[int]:
        return self.shape

    def _read(self, rows: int) -> Iterator[np.ndarray]:
        return map(_channels_last, self.array.chunks(rows))


def _channels_last(images: np.ndarray) -> np.ndarray:
    if images.ndim == 3:
        return images[..., None]
    return np.moveaxis(images, 1, 3) if images.shape[1] in (1, 3) and images.shape[3] > 4 else images


def _class_names(array: _Array) -> list[str]:
    with array.blamed():
        if math.prod(array.shape) > MAX_CLASSES:
            raise ValueError(f"there can be at most {MAX_CLASSES:,} classes.")
    names = [*map(_text, array.whole().flat)]
    if len(set(names)) < len(names):
        raise ValueError(f"Cannot use {array}: two classes have the same name.")
    return names


def _read_labels(
    pools: dict[str, _Images], arrays: dict[str, _Array], names: list[str] | None, legacy: bool
) -> tuple[int, list[str] | None]:
    """Give each pool its labels, and return the count and names of the classes."""
    for split, array in arrays.items():
        if (count := math.prod(array.shape[:1])) != pools[split].count:
            raise ValueError(f"Cannot use {array}: there are {pools[split].count} images but {count} labels.")
    stored = {split: array.whole() for split, array in arrays.items()}
    words = {s: [*map(_text, values.flat)] for s, values in stored.items() if values.dtype.kind in "SU"}
    names = names or (sorted if legacy else in_order)(set().union(*words.values())) or None
    index = {name: label for label, name in enumerate(names or ())}

    classes = len(index)
    for split, pool in pools.items():
        with arrays[split].blamed():
            values = stored[split]
            if split in words:
                if unknown := set(words[split]) - index.keys():
                    raise ValueError(f"{listed(sorted(unknown))} is not in class_names.")
                values = np.array([index[word] for word in words[split]])
            pool.labels = checked_labels(values)
            if len(pool.labels) != pool.count:  # Text labels with several columns.
                raise ValueError("each image needs exactly one label.")
            classes = max(classes, int(pool.labels.max()) + 1, *values.shape[1:])
            if classes > (most := len(index) or MAX_CLASSES):
                raise ValueError(f"the labels need {classes:,} classes, but there can be at most {most:,}.")
    return classes, names


def _text(name: object) -> str:
    return normalised(name.decode(errors="surrogateescape") if isinstance(name, bytes) else str(name))
