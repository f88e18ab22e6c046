"""A dataset from folders of images, one folder for each class."""

import functools
import unicodedata
import warnings
from collections.abc import Collection, Iterable, Sequence

import numpy as np

from roboc_keras.data.dataset import SPLITS
from roboc_keras.data.images import Encoded, is_grey, natural_shape
from roboc_keras.data.layout import Classes
from roboc_keras.data.names import in_order, listed
from roboc_keras.data.pools import UNSPLIT, FilePool, Source
from roboc_keras.data.shapes import SURVEYED, typical_shape
from roboc_keras.data.tree import Folder, is_image


def read_folders(name: str, layout: dict[str, Classes], splits: Collection[str], legacy: bool) -> Source:
    # The same split decides the classes, whichever splits are asked for.
    leading = next(split for split in (*SPLITS, UNSPLIT) if split in layout)
    names = list(layout[leading].folders) if legacy else in_order(layout[leading].folders)
    trains = "train" in splits and leading in ("train", UNSPLIT)
    if trains and len(names) < 2:
        raise ValueError(
            f"Training needs two classes or more, but {layout[leading].parent.path} has only {listed(names)}."
        )
    pools = {
        split: functools.cache(functools.partial(_listing, split, classes, names))
        for split, classes in layout.items()
    }
    if trains:
        counts = np.bincount(pools[leading]().labels, minlength=len(names))
        if empty := [names[int(label)] for label in np.flatnonzero(counts == 0)]:
            warnings.warn(f"These classes have no training images: {listed(empty)}.", stacklevel=1)
    return Source(name, pools, len(names), names)


class ListedFiles(FilePool):
    """Image files under `root`."""

    paths: Sequence[str]

    def __init__(self, identity: object, root: Folder, paths: Sequence[str], labels: np.ndarray) -> None:
        self.identity, self.root, self.paths, self.labels = identity, root, paths, labels
        self.state = root.state(paths)

    def natural_shape(self) -> Sequence[int]:
        def survey() -> tuple[int, int, int]:
            height, width, channels = typical_shape([natural_shape(file) for file in self._sample()])
            # Colour is dropped only if no file at all has any.
            return height, width, 1 if channels == 1 and all(map(is_grey, self._files())) else 3

        return self._cached("shape", survey).tolist()

    def _files(self) -> Iterable[Encoded]:
        return map(self.root.image, self.paths)

    def _sample(self) -> Iterable[Encoded]:
        chosen = np.random.default_rng(0).permutation(len(self.paths))[:SURVEYED]
        return (self.root.image(self.paths[index]) for index in chosen)


def _listing(split: str, classes: Classes, names: Sequence[str]) -> ListedFiles:
    """The images of one split, with the classes interleaved in proportion."""
    parent = classes.parent
    by_class, skipped = {}, list(parent.files)
    for name, folder in classes.folders.items():
        files = folder.walk(visited={parent.path.resolve()})
        by_class[name] = sorted(filter(is_image, files), key=functools.partial(unicodedata.normalize, "NFC"))
        skipped += [file for file in files if not is_image(file)]
    if skipped:
        warnings.warn(
            f"Skipped {len(skipped):,} file(s) in {parent.path} that are not images in a class folder, "
            f"such as {min(skipped)}.",
            stacklevel=1,
        )
    if unknown := [name for name in by_class.keys() - set(names) if by_class[name]]:
        raise ValueError(
            f"{parent.path} has the classes {listed(sorted(unknown))}, which are not among the dataset's "
            f"{listed(names)}. Use the same folder names in every split."
        )
    groups = [by_class.get(name, []) for name in names]
    paths = [path for group in groups for path in group]
    if not paths:
        raise ValueError(
            f"The class folders in {parent.path} hold no images that can be read, such as JPEG or PNG."
        )
    counts = [len(group) for group in groups]
    order = np.argsort(np.concatenate([(np.arange(n) + 0.5) / max(n, 1) for n in counts]), kind="stable")
    labels = np.repeat(np.arange(len(names), dtype=np.int64), counts)[order]
    return ListedFiles((str(parent.path), split), parent, [paths[index] for index in order], labels)
