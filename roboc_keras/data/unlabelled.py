"""Image files without labels, decoded by the rules of a dataset's, a few at a time."""

import errno
import os
import warnings
from collections.abc import Iterable, Iterator
from pathlib import Path

import numpy as np

from roboc_keras.data import batches
from roboc_keras.data.images import Encoded, Shape, decode
from roboc_keras.data.tree import DiskFolder, ZipFolder, is_image


def listed(paths: Iterable[str]) -> Iterator[Encoded]:
    """Each path that is a file, and the images at any depth of each folder or zip archive, sorted by name.

    Raises at once if a path leads nowhere, or to no image.
    """
    groups = [_images_at(Path(path).expanduser()) for path in paths]
    return (file for group in groups for file in group)


def decoded(
    files: Iterable[Encoded], shape: Shape, white: float | None
) -> Iterator[tuple[str, np.ndarray | ValueError]]:
    """Each file's name, with its uint8 pixels or else the reason why it has none."""
    if shape[2] not in (1, 3):
        raise ValueError(f"Image files can be loaded with 1 or 3 channels, not {shape[2]}.")

    def attempt(file: Encoded) -> tuple[str, np.ndarray | ValueError]:
        try:
            return file.name, decode(file, shape, white)
        except ValueError as error:
            return file.name, ValueError(str(error))  # Without the traceback, which holds the whole file.

    return batches.each(attempt, map(_with_size, files))


def _images_at(path: Path) -> Iterable[Encoded]:
    if not os.path.lexists(path):
        raise FileNotFoundError(errno.ENOENT, "There is no such file or folder", str(path))
    if not path.is_dir() and path.suffix.lower() != ".zip":
        return [Encoded(str(path))]
    folder = DiskFolder(path) if path.is_dir() else ZipFolder.of(path)
    files = sorted(folder.walk(visited=set()))
    images = list(filter(is_image, files))
    if not images:
        raise ValueError(f"{path} holds no images, such as JPEG or PNG files.")
    if skipped := [file for file in files if not is_image(file)]:
        warnings.warn(
            f"Skipped {len(skipped):,} file(s) in {path} that are not images, such as {skipped[0]}.",
            stacklevel=1,
        )
    return map(folder.image, images)


def _with_size(file: Encoded) -> Encoded:
    """A broken link, or a file that has gone since it was listed, counts as an empty file."""
    try:
        file.size()
    except OSError:
        return Encoded(file.name, b"")
    return file
