"""Decoding and converting many images, a bounded number at a time."""

import itertools
import os
from collections.abc import Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np

from roboc_keras.data.images import Encoded, Shape, convert, decode
from roboc_keras.data.shapes import chunk_rows

_MOST_THREADS = 8
_SMALL_FILE_BYTES = 4096


def decoded(files: Iterable[Encoded], shape: Shape) -> Iterator[np.ndarray]:
    """The files' pixels, in order, as uint8 chunks `(rows, *shape)`."""
    if shape[2] not in (1, 3):
        raise ValueError(f"Image files can be loaded with 1 or 3 channels, not {shape[2]}.")
    remaining = iter(files)
    rows = min(max(chunk_rows(shape), _MOST_THREADS), 256)
    with ThreadPoolExecutor(min(os.cpu_count() or 1, _MOST_THREADS)) as pool:
        while chunk := list(itertools.islice(remaining, rows)):
            # A thumbnail's time goes on Python, where threads only contend for the interpreter lock.
            small = all(_size(file) < _SMALL_FILE_BYTES for file in chunk[::64])
            yield np.stack(list((map if small else pool.map)(decode, chunk, itertools.repeat(shape))))


def converted(images: np.ndarray, shape: Shape) -> Iterator[np.ndarray]:
    """The `(N, H, W, C)` array `images` as chunks `(rows, *shape)`."""
    rows = chunk_rows(shape, images.shape[1:])
    for start in range(0, len(images), rows):
        chunk = images[start : start + rows]
        yield chunk if chunk.shape[1:] == shape else np.stack([convert(image, shape) for image in chunk])


def _size(file: Encoded) -> int:
    return Path(file.name).stat().st_size if file.content is None else len(file.content)
