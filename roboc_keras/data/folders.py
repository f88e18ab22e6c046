"""A dataset from folders of images, one folder for each class."""

import functools
import os
import warnings
import zlib
from collections.abc import Collection, Iterator
from pathlib import Path

import numpy as np

from roboc_keras.data.batches import decoded
from roboc_keras.data.cache import cached, digest, stamp
from roboc_keras.data.dataset import SPLITS, Dataset, Split, sources
from roboc_keras.data.images import Encoded, Shape, is_grey, natural_shape
from roboc_keras.data.layout import Layout, images_by_class, subfolders
from roboc_keras.data.names import listed, normalised
from roboc_keras.data.shapes import SURVEYED, Request, typical_shape

_KEPT_BACK_ONE_IN = 10


def read_folders(root: Path, request: Request, splits: Collection[str], trained_on: bool) -> Dataset:
    layout = Layout.of(root)
    folders = layout.splits
    kept_back = not folders and ("train" in splits or trained_on)
    if not folders:
        folders = dict.fromkeys(("train", "test") if kept_back else ("test",), layout.root)
    # The classes and the default shape come from one split, whichever splits are asked for.
    leading = next(split for split in SPLITS if split in folders)
    names = tuple(subfolders(folders[leading]))
    wanted = sources(str(root), splits, folders)
    if "train" in wanted and len(names) < 2:
        raise ValueError(
            f"Training needs two classes or more, but {folders['train']} has only {listed(names)}."
        )

    listing = functools.cache(lambda folder: _Listing(folder, names))
    listings = {split: listing(folders[source]) for split, source in wanted.items()}
    if "train" in wanted and (empty := listings["train"].empty_classes):
        warnings.warn(f"These classes have no training images: {listed(empty)}.", stacklevel=1)
    shape = request.shape(lambda: listing(folders[leading]).natural_shape().tolist())
    found = {split: files.load(shape, part=split if kept_back else None) for split, files in listings.items()}
    return Dataset.of(str(root), found, len(names), names)


class _Listing:
    """The images of one split, with the classes interleaved so that the first N stand for the whole."""

    def __init__(self, folder: Path, names: tuple[str, ...]) -> None:
        by_class, skipped = images_by_class(folder)
        if skipped:
            warnings.warn(
                f"Skipped {len(skipped):,} file(s) in {folder} that are not images in a class folder, "
                f"such as {min(skipped)}.",
                stacklevel=1,
            )
        if strangers := [name for name in by_class.keys() - set(names) if by_class[name]]:
            raise ValueError(
                f"{folder} has the classes {listed(sorted(strangers))}, which are not among the dataset's "
                f"{listed(names)}. Use the same folder names in every split."
            )
        groups = [by_class.get(name, []) for name in names]
        paths = [path for group in groups for path in group]
        if not paths:
            raise ValueError(
                f"The class folders in {folder} hold no images that can be read, such as JPEG or PNG."
            )
        counts = [len(group) for group in groups]
        order = np.argsort(np.concatenate([(np.arange(n) + 0.5) / max(n, 1) for n in counts]), kind="stable")
        self.folder = folder
        self.paths = [paths[index] for index in order]
        self.labels = np.repeat(np.arange(len(names), dtype=np.int64), counts)[order]
        self.empty_classes = [name for name, count in zip(names, counts, strict=True) if not count]
        self.state = digest((path, stamp(path)) for path in self.paths)

    def natural_shape(self) -> np.ndarray:
        def survey() -> Iterator[np.ndarray]:
            chosen = np.random.default_rng(0).permutation(len(self.paths))[:SURVEYED]
            height, width, channels = typical_shape([natural_shape(Encoded(self.paths[i])) for i in chosen])
            # Colour is dropped only if no file at all has any.
            grey = channels == 1 and all(is_grey(Encoded(path)) for path in self.paths)
            yield np.array([height, width, 1 if grey else 3])

        return cached((str(self.folder), "shape"), self.state, 3, survey)

    def load(self, shape: Shape, part: str | None) -> Split:
        """Every image, or the `part`, "train" or "test", of a folder that has no splits of its own."""
        paths, labels = self.paths, self.labels
        if part:
            chosen = [index for index, path in enumerate(paths) if self._part_of(path) == part]
            paths, labels = [paths[index] for index in chosen], labels[chosen]
        if not paths:
            raise ValueError(
                f"{self.folder} has too few images to keep some for testing. Add train/ and test/."
            )
        identity = str(self.folder), part, shape
        return Split(
            cached(identity, self.state, len(paths), lambda: decoded(map(Encoded, paths), shape)), labels
        )

    def _part_of(self, path: str) -> str:
        """By name alone, so that adding or moving files never turns a training image into a test image."""
        name = normalised(path.rpartition(os.sep)[2]).encode(errors="replace")
        return "train" if zlib.crc32(name) % _KEPT_BACK_ONE_IN else "test"
