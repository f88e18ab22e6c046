"""Writing files so that a crash leaves the old content or the new, never half of either."""

import csv
import json
import os
import warnings
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import filelock


@contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """Yield a hidden sibling of `path` to write; it takes the place of `path` if the block succeeds."""
    # The suffix is kept, because Keras and NumPy choose the format by it.
    partial = path.with_name(f".{path.stem}.partial{path.suffix}")
    try:
        yield partial
        with partial.open("rb+") as written:
            os.fsync(written.fileno())
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


def write_json(path: Path, content: Any) -> None:
    with replacing(path) as partial:
        # A path that is not UTF-8 holds lone surrogates, whose backslash form is JSON's own escape.
        text = json.dumps(content, indent=2, ensure_ascii=False) + "\n"
        partial.write_text(text, encoding="utf-8", errors="backslashreplace")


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
