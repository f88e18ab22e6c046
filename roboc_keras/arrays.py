"""Arrays of images that may be larger than memory, and the `.npz` files that keep them."""

import math
import mmap
import os
import shutil
import tempfile
import zipfile
from collections.abc import Iterator
from pathlib import Path
from typing import IO, Any

import numpy as np
from numpy.lib import format as npy

MOST_IN_MEMORY = 2**28
"""In bytes. A larger array lies in a temporary file."""
_BLOCK_BYTES = 2**24


def allocate(shape: tuple[int, ...], dtype: Any, folder: Path | None = None) -> np.ndarray:
    """As `np.empty`, but a large array is mapped from a file in `folder` that goes when the array does."""
    size = math.prod(shape) * np.dtype(dtype).itemsize
    if size <= MOST_IN_MEMORY:
        return np.empty(shape, dtype)
    folder = folder or Path(tempfile.gettempdir())
    # Through a memory map, a full disk would be a crash and not an error.
    require_room(folder, size, "Use fewer examples, or put --output_dir and TMPDIR on a larger disk")
    with tempfile.TemporaryFile(dir=folder) as file:
        return np.memmap(file, dtype, "w+", shape=shape)


def require_room(folder: Path, size: int, remedy: str) -> None:
    if (free := shutil.disk_usage(folder).free) < size:
        raise OSError(
            f"The images need {size / 2**30:,.1f} GiB, but {folder} has {free / 2**30:,.1f} GiB free. "
            f"{remedy}."
        )


def take(array: np.ndarray, rows: np.ndarray) -> np.ndarray:
    """`array[rows]`, which is a view if these are the first rows, and in a temporary file if it is large."""
    if np.array_equal(rows, np.arange(len(rows))):
        return array[: len(rows)]
    taken = allocate((len(rows), *array.shape[1:]), array.dtype)
    for part in _parts(taken):
        taken[part] = array[rows[part]]
        release(array, taken)
    return taken


def release(*arrays: np.ndarray) -> None:
    """Let go of the pages that memory maps have touched, which otherwise count as this process's memory."""
    for array in arrays:
        while isinstance(array.base, np.ndarray):
            array = array.base
        # A copy-on-write map would lose its changes.
        is_shared = getattr(array, "mode", "c") != "c"
        pages: Any = array.base
        if is_shared and array.nbytes > MOST_IN_MEMORY and hasattr(pages, "madvise"):
            pages.madvise(mmap.MADV_DONTNEED)


def blocks(array: np.ndarray) -> Iterator[np.ndarray]:
    """The bytes of `array` in C order, a few rows at a time. They are views if `array` is contiguous."""
    rows = np.atleast_1d(array)
    for part in _parts(rows):
        yield np.ascontiguousarray(rows[part]).reshape(-1).view(np.uint8)
        release(array)


def save_npz(path: Path, **arrays: np.ndarray) -> None:
    """As `np.savez`, which would bring the whole of a mapped array into memory."""
    with zipfile.ZipFile(path, "w") as archive:
        for name, array in arrays.items():
            with archive.open(f"{name}.npy", "w", force_zip64=True) as member:
                header = {"descr": array.dtype.str, "fortran_order": False, "shape": array.shape}
                npy.write_array_header_1_0(member, header)
                member.writelines(block.data for block in blocks(array))


def load_npz(path: Path, *names: str) -> list[np.ndarray]:
    """The arrays of these names, each checked against its size and checksum. Damage is a `ValueError`."""
    with path.open("rb") as file:
        try:
            with zipfile.ZipFile(file) as archive:
                members = [archive.getinfo(f"{name}.npy") for name in names]
                return [_read(archive.open(member), member.file_size, path.parent) for member in members]
        except Exception as error:  # zipfile and NumPy let through whatever a damaged file causes.
            raise ValueError(f"{path} cannot be read: {error}") from error


def read_header(member: IO[bytes], size: int) -> tuple[tuple[int, ...], bool, np.dtype]:
    """The shape, Fortran order and dtype of an `.npy` file, which must account for its `size` in bytes."""
    read = npy.read_array_header_1_0 if npy.read_magic(member) == (1, 0) else npy.read_array_header_2_0
    shape, fortran_order, dtype = read(member)
    if dtype.hasobject:
        raise ValueError("Object arrays are unsafe to read. Save numbers or text, not objects.")
    held = size - member.tell()
    if math.prod(shape) * dtype.itemsize != held or min(shape, default=0) < 0 or not dtype.itemsize:
        raise ValueError(f"its header claims {dtype} {shape}, but it holds {held:,} bytes.")
    return shape, fortran_order, dtype


def _parts(array: np.ndarray) -> Iterator[slice]:
    count = max(_BLOCK_BYTES // max(array[:1].nbytes, 1), 1)
    return (slice(start, start + count) for start in range(0, len(array), count))


def _read(member: IO[bytes], size: int, folder: Path) -> np.ndarray:
    with member:
        shape, fortran_order, dtype = read_header(member, size)
        if fortran_order:
            raise ValueError("an array is in Fortran order.")
        array = allocate(shape, dtype, folder if os.access(folder, os.W_OK) else None)
        for block in blocks(array):
            block[:] = np.frombuffer(member.read(len(block)), np.uint8)
        return array
