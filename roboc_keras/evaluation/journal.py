"""Finished pieces of attacks, kept on disk so that a killed evaluation repeats none of them."""

import time
import warnings
from collections.abc import Callable, Iterable
from pathlib import Path

import numpy as np

from roboc_keras import arrays
from roboc_keras.files import digest, replacing


class Journal:
    """Each entry is named after all that it was computed from, so no other evaluation can pick it up.

    It holds candidate images only. They are classified afresh when they are read back.
    """

    def __init__(self, folder: str | Path | None, weights: Iterable[object]) -> None:
        self.folder = None if folder is None else Path(folder).expanduser()
        self.recalled_seconds = 0.0
        if self.folder:
            self.folder.mkdir(parents=True, exist_ok=True)
            self._weights = digest(*(digest(np.asarray(weight)) for weight in weights))

    def recall(self, inputs: tuple[object, ...], compute: Callable[[], np.ndarray]) -> np.ndarray:
        """What `compute` returned for these `inputs` before, or else what it returns now."""
        if self.folder is None:
            return compute()
        path = self.folder / f"{digest(self._weights, *inputs)}.npz"
        try:
            images, seconds = arrays.load_npz(path, "images", "seconds")
        except FileNotFoundError:
            pass
        except ValueError as damage:
            warnings.warn(f"A saved chunk is damaged, so it is attacked again. {damage}", stacklevel=1)
        else:
            self.recalled_seconds += float(seconds)
            return images
        start = time.perf_counter()
        images = compute()
        with replacing(path) as partial:
            arrays.save_npz(partial, images=images, seconds=np.array(time.perf_counter() - start))
        return images

    def clock(self) -> float:
        """Seconds, counting the time that recalled entries first took."""
        return time.perf_counter() + self.recalled_seconds
