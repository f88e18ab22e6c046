"""Decoded arrays kept on disk and memory-mapped, so that data is decoded once and need not fit in memory."""

import hashlib
import itertools
import os
import shutil
import sys
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from pathlib import Path

import numpy as np
from filelock import FileLock
from tqdm import tqdm

BUDGET_BYTES = 20 * 2**30
_IN_USE_SECONDS = 3600
_FORMAT = 1  # Raise this when the same files would decode to other pixels.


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
    with suppress(FileNotFoundError, ValueError, EOFError):
        return _mapped(path)
    with FileLock(folder / "lock"):
        with suppress(FileNotFoundError, ValueError, EOFError):  # Another process may just have written it.
            return _mapped(path)
        _remove([*folder.glob(f"{family}-*.npy"), *folder.glob("*.partial")])
        _write(path, rows, chunks())
        return _mapped(path)


def digest(items: Iterable[object]) -> str:
    state = hashlib.sha256()
    for item in items:
        state.update(ascii(item).encode() + b"\n")
    return state.hexdigest()[:24]


def stamp(path: str | Path) -> tuple[int, ...]:
    """Changes when the file does. On POSIX, the change time also catches an edit that restored the date."""
    status = os.stat(path)  # noqa: PTH116 - a Path for each of a million files would double the time.
    return status.st_size, status.st_mtime_ns, status.st_ctime_ns


def _folder() -> Path:
    if chosen := os.environ.get("ROBOC_CACHE_DIR"):
        root = Path(chosen).expanduser()
    elif sys.platform == "darwin":
        root = Path.home() / "Library" / "Caches" / "roboc_keras"
    else:
        variable = "LOCALAPPDATA" if sys.platform == "win32" else "XDG_CACHE_HOME"
        root = Path(os.environ.get(variable) or Path.home() / ".cache") / "roboc_keras"
    folder = root / "decoded-images"
    try:
        folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        folder.chmod(0o700)  # Also fails if the folder is another user's.
    except OSError as error:
        raise OSError(f"Cannot keep decoded images in {root} ({error}). Set ROBOC_CACHE_DIR.") from error
    return folder


def _mapped(path: Path) -> np.ndarray:
    os.utime(path)  # The modification time records the last use.
    return np.load(path, mmap_mode="r")


def _write(path: Path, rows: int, chunks: Iterator[np.ndarray]) -> None:
    first = next(chunks)
    _make_room(path.parent, rows * first[0].nbytes)
    header = {"descr": first.dtype.str, "fortran_order": False, "shape": (rows, *first.shape[1:])}
    partial = path.with_suffix(".partial")
    progress = tqdm(total=rows, desc="Decoding", unit=" images", delay=2, leave=False, disable=None)
    try:
        # Plain writes: through a memory map, a full disk would be a crash and not an error.
        with partial.open("wb") as file, progress:
            np.lib.format.write_array_header_1_0(file, header)
            for chunk in itertools.chain([first], chunks):
                file.write(np.ascontiguousarray(chunk).data)
                progress.update(len(chunk))
            file.flush()
            os.fsync(file.fileno())
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


def _make_room(folder: Path, needed: int) -> None:
    """Drop the entries unused for longest, but none that a running job is likely to have just loaded."""
    entries = sorted((path.stat().st_mtime, path.stat().st_size, path) for path in folder.glob("*.npy"))
    total = needed + sum(size for _, size, _ in entries)
    for used, size, path in entries:
        crowded = total > BUDGET_BYTES or shutil.disk_usage(folder).free < needed
        if crowded and used < time.time() - _IN_USE_SECONDS:
            _remove([path])
            total -= size
    if (free := shutil.disk_usage(folder).free) < needed:
        raise OSError(
            f"The decoded images need {needed / 2**30:,.1f} GiB, but {folder} has {free / 2**30:,.1f} GiB "
            "free. Choose a smaller image_size, or set ROBOC_CACHE_DIR to a larger disk."
        )


def _remove(paths: Iterable[Path]) -> None:
    for path in paths:
        with suppress(OSError):  # Windows keeps a file that some process has mapped.
            path.unlink()
