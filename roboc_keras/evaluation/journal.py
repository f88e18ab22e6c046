"""What each stage made of each chunk, kept on disk so that a killed evaluation repeats none of it."""

import time
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from roboc_keras import arrays
from roboc_keras.files import digest, replacing


class Entry(NamedTuple):
    """A stage's outcome, and the model's logits for its images. Both are empty if it offers no images."""

    proved: np.ndarray
    images: np.ndarray
    logits: np.ndarray
    limit: Any = 0.0
    """The seconds that each example was allowed, if the stage has such a limit."""


class Journal:
    """Each entry is named after all that it was computed from, so no other evaluation can pick it up."""

    def __init__(self, folder: str | Path | None) -> None:
        self.folder = None if folder is None else Path(folder).expanduser()
        self._recalled_seconds = 0.0
        if self.folder:
            self.folder.mkdir(parents=True, exist_ok=True)

    def recall(
        self,
        inputs: tuple[object, ...],
        compute: Callable[[], Entry],
        still_holds: Callable[[Entry], bool],
        threads: int = 1,
    ) -> Entry:
        """What `compute` returned for these `inputs` before, if it `still_holds`, or else a new result.

        `threads` compute entries side by side, and so share the time that one takes.
        """
        assert self.folder
        path = self.folder / f"{digest(Entry._fields, *inputs)}.npz"
        try:
            *fields, seconds = arrays.load_npz(path, *Entry._fields, "seconds")
        except FileNotFoundError:
            pass
        except ValueError as damage:
            warnings.warn(f"A saved chunk is damaged, so it is attacked again. {damage}", stacklevel=1)
        else:
            if still_holds(entry := Entry(*fields)):
                self._recalled_seconds += float(seconds)
                return entry
        start = time.perf_counter()
        entry = compute()
        with replacing(path) as partial:
            saved = {**entry._asdict(), "seconds": (time.perf_counter() - start) / threads}
            arrays.save_npz(partial, **{name: np.asarray(value) for name, value in saved.items()})
        return entry

    def clock(self) -> float:
        """Seconds, counting the time that recalled entries first took."""
        return time.perf_counter() + self._recalled_seconds
