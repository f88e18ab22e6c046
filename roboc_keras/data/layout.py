"""Finding the splits and classes among a user's folders."""

import warnings
from dataclasses import dataclass

from roboc_keras.data import split_names
from roboc_keras.data.names import listed
from roboc_keras.data.pools import UNSPLIT
from roboc_keras.data.tree import Folder


class NoClassFoldersError(ValueError):
    """A folder holds no class folders. The caller may still find labels in a CSV file."""


@dataclass(frozen=True)
class Classes:
    """The class folders of one split, and the folder that they lie in or under."""

    parent: Folder
    folders: dict[str, Folder]


def unwrapped(root: Folder) -> Folder:
    """`root` without the extra levels of lone folders that unpacking an archive often adds."""
    while (inner := _lone_folder(root)) and not root.tables:
        if _is_split_of_classes(inner) or not (inner.tables or (inner.folders and _is_wrapper(inner))):
            break
        root = inner
    return root


def find_splits(root: Folder, splits_inside_classes: bool) -> dict[str, Classes]:
    """The class folders of each split, or of `UNSPLIT` alone."""
    if not root.folders:
        raise NoClassFoldersError(
            f"{root.path} holds no class folders. Arrange the images as CLASS/IMAGE, or as train/CLASS/IMAGE "
            "and test/CLASS/IMAGE, or list them with their labels in a CSV file."
        )
    if splits_inside_classes and (inside := _splits_inside_classes(root)):
        return inside
    candidates = split_names.splits_among(root.folders)
    contents = {name: _contents(root.folders[name], meaning.split) for name, meaning in candidates.items()}
    # A folder named "train" that holds no folders is a class (railway trains), and not a split.
    labelled = {name: meaning for name, meaning in candidates.items() if contents[name].folders}
    if found := split_names.assigned(labelled, f"{root.path} has two folders"):
        if others := [name for name in root.folders if name not in found.values()]:
            if len(found) == 1:
                _refuse_split_that_may_be_a_class(root, next(iter(found.values())), others)
            warnings.warn(
                f"Skipped {listed(others)} in {root.path}: not a split of class folders.", stacklevel=1
            )
        return {split: Classes(contents[name], contents[name].folders) for split, name in found.items()}
    if len({meaning.split for meaning in candidates.values()}) > 1:
        raise NoClassFoldersError(
            f"{listed(list(candidates))} in {root.path} are splits, but hold no class folders. Arrange the "
            "images as SPLIT/CLASS/IMAGE, or list them with their labels in a CSV file."
        )
    if (inner := _lone_folder(root)) and inner.folders and _is_wrapper(inner):
        return find_splits(inner, splits_inside_classes)
    return {UNSPLIT: Classes(root, root.folders)}


def _refuse_split_that_may_be_a_class(root: Folder, name: str, others: list[str]) -> None:
    """Refuse a "split" that may be a class, as `train` is in `train/2020`, `bus/2020` and `car/2020`."""
    inner = root.folders[name].folders.keys()
    alike = [other for other in others if inner & root.folders[other].folders.keys()]
    if len(alike) > 1:
        raise ValueError(
            f"{name!r} in {root.path} may be a split, or a class like {listed(alike)}. If it is a class, "
            "rename it; if it is a split, name the others val and test or move them away."
        )


def _lone_folder(folder: Folder) -> Folder | None:
    only, *rest = folder.folders.values() or [None]
    return only if only and not rest and not only.is_link else None


def _is_wrapper(folder: Folder) -> bool:
    """Whether a lone folder only wraps the data. If it holds more images than subfolders, it is a class."""
    return not folder.holds_images or len(folder.folders) > len(folder.files)


def _is_split_of_classes(folder: Folder) -> bool:
    """True of `train/` with class folders inside; False of `training_data/` with `train/` and `test/`."""
    inner = {meaning.split for meaning in split_names.splits_among(folder.folders).values()}
    meaning = split_names.parsed(folder.path.name)
    if meaning is None or not meaning.is_plain or not inner <= {meaning.split}:
        return False
    return bool(_contents(folder, meaning.split).folders)


def _contents(folder: Folder, split: str) -> Folder:
    """The folder that holds the classes of a split, as in `train/train/CLASS` or `test/images/CLASS`."""
    while (inner := _lone_folder(folder)) and not folder.holds_images:
        meaning, words = split_names.parsed(inner.path.name), split_names.words(inner.path.name)
        repeats = meaning is not None and meaning.split == split
        generic = bool(words) and all(map(split_names.is_filler, words))
        # A lone folder inside the training split cannot be its only class. Inside a test split, it can.
        if not (repeats or generic or (split == "train" and inner.folders and not inner.holds_images)):
            break
        folder = inner
    return folder


def _splits_inside_classes(root: Folder) -> dict[str, Classes]:
    """The layout `CLASS/train/IMAGE` beside `CLASS/test/IMAGE`."""
    found: dict[str, Classes] = {}
    for name, folder in root.folders.items():
        candidates = split_names.splits_among(folder.folders)
        if not candidates or len(candidates) < len(folder.folders) or folder.holds_images:
            return {}
        for split, inner in split_names.assigned(candidates, f"{folder.path} has two folders").items():
            if not folder.folders[inner].holds_images:
                return {}
            found.setdefault(split, Classes(root, {})).folders[name] = folder.folders[inner]
    is_split = len(split_names.splits_among(root.folders)) == len(root.folders)
    return found if len(found) > 1 and not is_split else {}
