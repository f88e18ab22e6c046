"""Finding the splits, classes and image files in a user's folder."""

import os
import warnings
from dataclasses import dataclass
from pathlib import Path

from roboc_keras.data.images import SUFFIXES
from roboc_keras.data.names import listed, normalised

_SPLIT_OF = {
    **dict.fromkeys(("train", "training"), "train"),
    **dict.fromkeys(("val", "valid", "validation"), "validation"),
    **dict.fromkeys(("test", "testing"), "test"),
}
_SYSTEM_NAMES = frozenset(
    {"__macosx", "thumbs.db", "ehthumbs.db", "desktop.ini", "$recycle.bin", "@eadir", "icon\r", "lost+found"}
)


@dataclass(frozen=True)
class Layout:
    """`splits` maps each split to its folder of class folders. It is empty if `root` itself is one."""

    root: Path
    splits: dict[str, Path]

    @classmethod
    def of(cls, root: Path) -> "Layout":
        folders = subfolders(root)
        # A folder named "train" that holds no folders is the class of trains.
        splits = [name for name, path in folders.items() if name.lower() in _SPLIT_OF and subfolders(path)]
        found = {_SPLIT_OF[name.lower()]: folders[name] for name in splits}
        if len(found) < len(splits):
            raise ValueError(
                f"{root} has two folders for one split among {listed(splits)}. Keep one of them."
            )
        if found:
            if others := [name for name in folders if name not in splits]:
                warnings.warn(
                    f"Skipped {listed(others)} in {root}: not a split of class folders.", stacklevel=1
                )
            return cls(root, found)
        if not folders:
            raise ValueError(
                f"{root} holds no class folders. Arrange the images as CLASS/IMAGE, or as train/CLASS/IMAGE "
                "and test/CLASS/IMAGE."
            )
        only, *rest = folders.values()
        # Unpacking an archive often adds a level.
        if not rest and not only.is_symlink() and subfolders(only) and not _holds_images(only):
            return cls.of(only)
        return cls(root, {})


def subfolders(folder: Path) -> dict[str, Path]:
    """The visible folders in `folder` by name, in sorted order."""
    paths = [Path(entry.path) for entry in _visible(folder) if entry.is_dir()]
    named = {normalised(path.name): path for path in paths}
    if len(named) < len(paths):
        raise ValueError(f"{folder} has two folders whose names differ only in Unicode form. Merge them.")
    return dict(sorted(named.items()))


def images_by_class(folder: Path) -> tuple[dict[str, list[str]], list[str]]:
    """The sorted image paths at any depth of each class folder, and the paths of the files left out."""
    skipped = [entry.path for entry in _visible(folder) if not entry.is_dir()]
    found = {}
    for name, path in subfolders(folder).items():
        files = _walk(path, visited={folder.resolve()})
        found[name] = sorted(filter(_is_image, files), key=normalised)
        skipped += [file for file in files if not _is_image(file)]
    return found, skipped


def _walk(folder: Path, visited: set[Path]) -> list[str]:
    """Links are followed, but into each folder only once."""
    if (target := folder.resolve()) in visited:
        return []
    visited.add(target)
    files = []
    for entry in _visible(folder):
        if entry.is_dir():
            files += _walk(Path(entry.path), visited)
        elif entry.is_file() or entry.is_symlink():  # A broken link is kept, to be reported by name.
            files.append(entry.path)
    return files


def _visible(folder: Path) -> list[os.DirEntry[str]]:
    with os.scandir(folder) as entries:
        return [
            entry for entry in entries if entry.name[0] != "." and entry.name.lower() not in _SYSTEM_NAMES
        ]


def _holds_images(folder: Path) -> bool:
    return any(_is_image(entry.name) for entry in _visible(folder))


def _is_image(path: str) -> bool:
    return path[path.rfind(".") :].lower() in SUFFIXES
