"""Stored files: writing them atomically, reading them back with their types checked, and hashing content."""

import csv
import dataclasses
import hashlib
import json
import os
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import filelock
import msgspec
import numpy as np

from roboc_keras import arrays


def digest(*parts: object) -> str:
    """32 hexadecimal digits of SHA-256. Runs and reports store them, so the result must never change.

    An array counts by its dtype, shape and values, bytes as they are, and anything else by its `repr`.
    An iterator stands for its items, which are read one at a time.
    """
    state = hashlib.sha256()
    for part in parts:
        for item in part if isinstance(part, Iterator) else [part]:
            if isinstance(item, np.ndarray):
                state.update(f"{item.dtype}{item.shape}".encode())
                for block in arrays.blocks(item):
                    state.update(block.data)
            else:
                state.update(item if isinstance(item, bytes) else repr(item).encode())
    return state.hexdigest()[:32]


@contextmanager
def replacing(path: Path, *, sync: bool = True) -> Iterator[Path]:
    """Yield a hidden sibling of `path` to write; it takes the place of `path` if the block succeeds.

    So a crash leaves the old content or the new, never half of either. With `sync`, so does a power cut.
    """
    # The suffix is kept, because Keras and NumPy choose the format by it.
    partial = path.with_name(f".{path.stem}.partial{path.suffix}")
    try:
        yield partial
        if sync:
            flush(partial)
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


def flush(path: Path) -> None:
    """Wait until the file is on the disk."""
    with path.open("rb+") as file:
        os.fsync(file.fileno())


def write_json(path: Path, content: Any) -> None:
    with replacing(path) as partial:
        # A path that is not UTF-8 holds lone surrogates, whose backslash form is JSON's own escape.
        text = json.dumps(content, indent=2, ensure_ascii=False) + "\n"
        partial.write_text(text, encoding="utf-8", errors="backslashreplace")


def read_json[T](path: Path, newest_format: int, parse: Callable[[dict[str, Any]], T]) -> T:
    """What `parse` makes of a JSON object with a `format_version`. Raises ValueError if it cannot."""
    try:
        content = json.loads(path.read_bytes())
        if (version := typed(content["format_version"], int)) <= newest_format:
            return parse(content)
    except (LookupError, RecursionError, TypeError, ValueError) as error:
        problem = f"it lacks {error}" if isinstance(error, KeyError) else error
        raise ValueError(f"{path} is damaged, or was not written by roboc_keras: {problem}") from error
    raise ValueError(f"{path} has format version {version}. Upgrade roboc_keras to open it.")


def typed[T](content: Any, kind: type[T]) -> T:
    """Parsed JSON as `kind`, such as a dataclass. Raises ValueError on a wrong type or field."""
    try:
        value = msgspec.convert(content, kind)
    except msgspec.ValidationError as error:
        raise ValueError(str(error)) from error
    # msgspec skips unknown fields, so a misspelt one would silently take its default.
    if dataclasses.is_dataclass(value) and (unknown := content.keys() - vars(value).keys()):
        raise ValueError(f"Unknown field `{min(unknown)}`")
    return value


def write_csv(path: Path, rows: list[dict[str, Any]]) -> None:
    """The columns are the keys of the last row.

    Windows cannot replace a file that is open in a spreadsheet. The rows then go to `NAME.latest.csv`,
    which is deleted once `path` can be written again.
    """
    latest = path.with_suffix(f".latest{path.suffix}")
    try:
        _write_rows(path, rows)
    except PermissionError:
        if not path.exists():
            raise
        with suppress(PermissionError):  # It may be open too. The next call writes every row again.
            _write_rows(latest, rows)
        warnings.warn(f"{path} is open in another program, so new rows go to {latest.name}.", stacklevel=1)
    else:
        with suppress(PermissionError):
            latest.unlink(missing_ok=True)


def _write_rows(path: Path, rows: list[dict[str, Any]]) -> None:
    with replacing(path) as partial, partial.open("w", newline="", encoding="utf-8") as file:
        table = csv.DictWriter(file, list(rows[-1]))
        table.writeheader()
        table.writerows(rows)


def acquired_lock(path: Path, refusal: str) -> filelock.BaseFileLock:
    """Lock the file `path`, or raise `refusal`. The system releases the lock when the process dies."""
    path.parent.mkdir(parents=True, exist_ok=True)
    lock = filelock.FileLock(path, blocking=False)
    try:
        lock.acquire()
    except filelock.Timeout:
        raise ValueError(refusal) from None
    return lock
