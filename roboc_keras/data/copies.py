"""Finding the test images that are exact copies of training images."""

from typing import Any

import numpy as np

from roboc_keras.data.batches import sliced
from roboc_keras.data.cache import checksum
from roboc_keras.data.dataset import Split, as_pixels
from roboc_keras.data.shapes import chunk_rows

_PROBES = 32


def count_copies(train: Split | np.ndarray, test: Split | np.ndarray) -> int:
    """How many images of `test` have exactly the pixels of some image of `train`."""
    return len(copied_rows(*(part.images if isinstance(part, Split) else part for part in (train, test))))


def copied_rows(train: np.ndarray, test: np.ndarray) -> list[int]:
    """Only images that agree at a few places are compared in full."""
    if train.shape[1:] != test.shape[1:]:
        raise ValueError(f"Images of shapes {train.shape[1:]} and {test.shape[1:]} cannot be compared.")
    if not len(train) or not len(test):
        return []
    train_probes, test_probes = _probed(train), _probed(test)
    known = {checksum(as_pixels(train[row])) for row in np.flatnonzero(np.isin(train_probes, test_probes))}
    suspects = np.flatnonzero(np.isin(test_probes, train_probes))
    return [int(row) for row in suspects if checksum(as_pixels(test[row])) in known]


def _probed(images: np.ndarray) -> np.ndarray:
    random = np.random.default_rng(0)
    places: Any = (slice(None), *(random.integers(0, side, _PROBES) for side in images.shape[1:]))
    weights = random.integers(0, 2**63, _PROBES, np.uint64)
    chunks = sliced(images, chunk_rows(images.shape[1:]))
    return np.concatenate([as_pixels(chunk[places]).view(np.uint32) @ weights for chunk in chunks])
