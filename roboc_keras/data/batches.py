"""Decoding and converting many images, a bounded number at a time."""

import itertools
import os
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor

import numpy as np

from roboc_keras.data.images import Encoded, Shape, convert, decode
from roboc_keras.data.shapes import chunk_rows

_MOST_THREADS = 8
_MOST_FILES = 256
_SMALL_FILE_BYTES = 4096


def each[Result](function: Callable[[Encoded], Result], files: Iterable[Encoded]) -> Iterator[Result]:
    for _, results in _mapped(function, files, _MOST_FILES):
        yield from results


def decoded(
    files: Iterable[Encoded], shape: Shape, white: float | None
) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """The files' pixels, in order, as uint8 chunks `(rows, *shape)`, each with its files' keys."""
    if shape[2] not in (1, 3):
        raise ValueError(f"Image files can be loaded with 1 or 3 channels, not {shape[2]}.")
    rows = min(max(chunk_rows(shape), _MOST_THREADS), _MOST_FILES)
    for chunk, pixels in _mapped(lambda file: decode(file, shape, white), files, rows):
        yield np.stack(pixels), np.array([file.key for file in chunk], np.uint64)


def converted(images: np.ndarray, shape: Shape) -> Iterator[np.ndarray]:
    """The `(N, H, W, C)` array `images` as chunks `(rows, *shape)`."""
    for chunk in sliced(images, chunk_rows(shape, images.shape[1:])):
        yield chunk if chunk.shape[1:] == shape else np.stack([convert(image, shape) for image in chunk])


def sliced(array: np.ndarray, rows: int) -> Iterator[np.ndarray]:
    return (array[start : start + rows] for start in range(0, len(array), rows))


def _mapped[Result](
    function: Callable[[Encoded], Result], files: Iterable[Encoded], rows: int
) -> Iterator[tuple[list[Encoded], list[Result]]]:
    remaining = iter(files)
    with ThreadPoolExecutor(min(os.cpu_count() or 1, _MOST_THREADS)) as pool:
        while chunk := list(itertools.islice(remaining, rows)):
            # Decoding a small file is mostly Python code, which threads would only slow down.
            small = all(file.size() < _SMALL_FILE_BYTES for file in chunk[::64])
            yield chunk, list((map if small else pool.map)(function, chunk))
