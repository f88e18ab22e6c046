"""Choosing the reader for a user's folder or file."""

import os
from contextlib import suppress
from pathlib import Path

from roboc_keras.data import split_names
from roboc_keras.data.folders import read_folders
from roboc_keras.data.layout import Classes, NoClassFoldersError, find_splits, unwrapped
from roboc_keras.data.npz import read_npz
from roboc_keras.data.pools import UNSPLIT, Source
from roboc_keras.data.selection import Options
from roboc_keras.data.table import NoLabelsError
from roboc_keras.data.tables import read_split_tables, read_tables
from roboc_keras.data.tree import TABLE_SUFFIXES, DiskFolder, Folder, ZipFolder

FILE_SUFFIXES = (".npz", ".zip", *TABLE_SUFFIXES)


def read_path(path: Path, options: Options) -> Source:
    # Download caches and DVC link a file's name to a target without a suffix, which tells no format.
    hides_format = path.is_file() and path.resolve().suffix.lower() not in FILE_SUFFIXES
    path = path.parent.resolve() / path.name if hides_format else path.resolve()
    suffix = path.suffix.lower()
    if path.is_dir():
        return _read_tree(str(path), DiskFolder(path), options)
    if suffix == ".zip":
        return _read_tree(str(path), ZipFolder.of(path), options)
    if suffix == ".npz":
        return read_npz(path, options.splits, options.legacy)
    if suffix in TABLE_SUFFIXES:
        return read_tables(str(path), DiskFolder(path.parent), [str(path)])
    raise ValueError(
        f"{path} is neither a folder nor an .npz, .zip or .csv file. If it is an archive, unpack it."
    )


def _read_tree(name: str, root: Folder, options: Options) -> Source:
    """Class folders give the labels where there are any, and a table beside the images otherwise."""
    root = unwrapped(root)
    tables = [] if options.legacy else root.tables
    try:
        layout = find_splits(root, splits_inside_classes=not options.legacy)
    except NoClassFoldersError as error:
        if not tables:
            candidates = split_names.splits_among(
                [name for name, folder in root.folders.items() if folder.tables]
            )
            if not (found := split_names.assigned(candidates, f"{root.path} has two folders")):
                raise
            folders = {split if len(found) > 1 else UNSPLIT: root.folders[found[split]] for split in found}
            return read_split_tables(name, folders)
        try:
            return read_tables(name, root, tables)
        except NoLabelsError as reason:
            raise ValueError(f"{error} {reason}") from reason
    if tables and UNSPLIT in layout:
        if _only_hold_images(layout[UNSPLIT]):
            with suppress(NoLabelsError):
                return read_tables(name, root, tables)
        else:
            _require_agreement(name, root, tables)
    return read_folders(name, layout, options.splits, options.legacy)


def _only_hold_images(classes: Classes) -> bool:
    """Whether the folders are mere containers, such as `images`, or `images_part_1` and `images_part_2`."""
    names = {tuple(split_names.words(name)) for name in classes.folders}
    generic = all(any(split_names.is_filler(word) for word in words) for words in names)
    return len(classes.folders) == 1 or (generic and len(names) == 1)


def _require_agreement(name: str, root: Folder, tables: list[str]) -> None:
    """Refuse folders whose images have different labels in a table: they may be patients, and not classes."""
    try:
        pools = [opened() for opened in read_tables(name, root, tables).pools.values()]
    except ValueError:  # The tables do not label the images, so there is nothing to compare.
        return
    labels: dict[str, int] = {}
    for pool in pools:
        for path, label in zip(pool.paths or (), pool.labels, strict=False):
            folder = path.removeprefix(f"{root.path}{os.sep}").partition(os.sep)[0]
            if labels.setdefault(folder, label) != label:
                raise ValueError(
                    f"The folders in {root.path} and the labels in {tables[0]} are different classes. Give "
                    "the path of the table to use its labels, or move it away to use the folders."
                )
