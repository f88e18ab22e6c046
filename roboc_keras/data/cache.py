"""Decoded arrays kept on disk and memory-mapped, so that data is decoded once and need not fit in memory."""

import io
import itertools
import os
import shutil
import time
import warnings
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from pathlib import Path
from typing import IO, Any

import numpy as np
import platformdirs
from filelock import FileLock
from tqdm import tqdm
from xxhash import xxh3_64

from roboc_keras.arrays import require_room
from roboc_keras.files import digest, replacing

BUDGET_BYTES = 20 * 2**30
_IN_USE_SECONDS = 3600
_CHECKSUM_BYTES = 8
_FORMAT = 2  # Raise this when the same files would decode to other pixels.


def cached(
    identity: object, state: object, rows: int, chunks: Callable[[], Iterator[np.ndarray]]
) -> np.ndarray:
    """The `rows` rows that `chunks()` yields, joined, as a read-only memory map.

    `identity` says what the array is, and `state` which version of its source it comes from; both count by
    their `repr`. A new state replaces the old one.
    """
    folder = _folder()
    family = digest([_FORMAT, identity])
    path = folder / f"{family}-{digest([state])}.npy"
    if _is_whole(path):
        return _mapped(path)
    with FileLock(folder / "lock"):
        if _is_whole(path):  # Another process has just written it.
            return _mapped(path)
        if path.exists():
            warnings.warn(f"The cache entry {path} was damaged, and is rebuilt from the data.", stacklevel=1)
        _remove([*folder.glob(f"{family}-*.npy"), *folder.glob("*.partial*")])
        _write(path, rows, chunks())
        return _mapped(path)


def cached_value(identity: object, state: object, compute: Callable[[], Any]) -> np.ndarray:
    """What `compute()` gives, as an array in memory. It is kept on disk as in `cached`."""
    return np.array(cached(identity, state, 1, lambda: iter([np.asarray(compute())[None]]))[0])


def checksum(array: np.ndarray) -> int:
    return xxh3_64(np.ascontiguousarray(array).data).intdigest()


def stamp(path: str | Path) -> tuple[int, ...]:
    """A value that changes when the file does: on POSIX, even if an edit restores its modification time."""
    status = os.stat(path)  # noqa: PTH116 - a Path for each of a million files would double the time.
    return status.st_size, status.st_mtime_ns, status.st_ctime_ns


def _folder() -> Path:
    usual = platformdirs.user_cache_path("roboc_keras", appauthor=False, opinion=False)
    root = Path(os.environ.get("ROBOC_CACHE_DIR") or usual).expanduser()
    folder = root / "decoded-images"
    try:
        folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        folder.chmod(0o700)  # Also fails if the folder is another user's.
    except OSError as error:
        raise OSError(f"Cannot keep decoded images in {root} ({error}). Set ROBOC_CACHE_DIR.") from error
    return folder


def _is_whole(path: Path) -> bool:
    """Whether the entry exists, and matches the checksum at its end."""
    try:
        with path.open("rb") as file:
            return _checksum_of(file, os.fstat(file.fileno()).st_size - _CHECKSUM_BYTES) == file.read()
    except FileNotFoundError:
        return False


def _checksum_of(file: IO[bytes], length: int) -> bytes:
    state = xxh3_64()
    while length > 0 and (block := file.read(min(length, 2**18))):
        state.update(block)
        length -= len(block)
    return state.digest()


def _mapped(path: Path) -> np.ndarray:
    os.utime(path)  # The modification time records the last use.
    return np.load(path, mmap_mode="r")


def _write(path: Path, rows: int, chunks: Iterator[np.ndarray]) -> None:
    first = next(chunks)
    _make_room(path.parent, rows * first[0].nbytes)
    header = {"descr": first.dtype.str, "fortran_order": False, "shape": (rows, *first.shape[1:])}
    progress = tqdm(total=rows, desc="Decoding", unit=" images", delay=2, leave=False, disable=None)
    # Plain writes: through a memory map, a full disk would be a crash and not an error. There is no
    # wait for the disk, since the checksum finds an entry that a power cut has spoilt.
    with replacing(path, sync=False) as partial, partial.open("wb") as file, progress:
        np.lib.format.write_array_header_1_0(start := io.BytesIO(), header)
        file.write(start.getvalue())
        state = xxh3_64(start.getvalue())
        for chunk in itertools.chain([first], chunks):
            content = np.ascontiguousarray(chunk).reshape(-1).view(np.uint8).data
            file.write(content)
            state.update(content)
            progress.update(len(chunk))
        file.write(state.digest())


def _make_room(folder: Path, needed: int) -> None:
    """Drop the entries unused for longest, but none that a running job is likely to have just loaded."""
    entries = sorted((path.stat().st_mtime, path.stat().st_size, path) for path in folder.glob("*.npy"))
    total = needed + sum(size for _, size, _ in entries)
    for used, size, path in entries:
        crowded = total > BUDGET_BYTES or shutil.disk_usage(folder).free < needed
        if crowded and used < time.time() - _IN_USE_SECONDS:
            _remove([path])
            total -= size
    require_room(folder, needed, "Choose a smaller image_size, or set ROBOC_CACHE_DIR to a larger disk")


def _remove(paths: Iterable[Path]) -> None:
    for path in paths:
        with suppress(OSError):  # Windows keeps a file that some process has mapped.
            path.unlink()
