"""Fixed class centres: float64 matrices of shape `(width, classes)` whose columns have unit length."""

import numpy as np

from roboc_keras.centers.codes import code
from roboc_keras.centers.hadamard import orthonormal
from roboc_keras.centers.repulsion import repelled

MAX_ENTRIES = 2**27
"""The largest `width * classes` that is built: a float32 kernel of 512 MiB."""


def orthogonal(width: int, classes: int) -> np.ndarray:
    """Dense centres: orthogonal where `classes <= width`, and as far apart as we can put them otherwise.

    For a power of two this is Algorithm 1 of Xu, Li and Yang (2021) with s = 1.
    """
    _check_size(width, classes)
    if classes <= width:
        return orthonormal(width, classes)
    return code(width, classes) if width >= 16 else repelled(width, classes)


def max_mahalanobis(width: int, classes: int) -> np.ndarray:
    """The upper-triangular simplex of GenerateOptMeans (Pang et al., 2018): all cosines are −1/(K − 1).

    The paper solves for one entry after another. Each row holds a single value to the right of its
    diagonal, so we write the solution down instead.
    """
    _check_size(width, classes)
    if not 2 <= classes <= width + 1:
        raise ValueError(
            f"A simplex on {width} features holds 2 to {width + 1} classes, not {classes}. "
            "Widen the layer before the head, or use OrthogonalDense."
        )
    later = np.arange(classes - 1, 0, -1)  # How many centres follow the one on each row's diagonal.
    diagonal = np.sqrt(classes * later / ((classes - 1) * (later + 1)))
    centers = np.zeros((width, classes))
    centers[: classes - 1] = np.triu(np.broadcast_to((-diagonal / later)[:, None], (classes - 1, classes)))
    np.fill_diagonal(centers[: classes - 1], diagonal)
    return centers


def welch_bound(width: int, classes: int) -> float:
    """No `classes` unit vectors in `width` dimensions have a largest |cosine| below this (Welch, 1974)."""
    return float(np.sqrt((classes - width) / (width * (classes - 1)))) if classes > width else 0.0


def _check_size(width: int, classes: int) -> None:
    if width < 1 or classes < 1:
        raise ValueError(f"Centres need at least one feature and one class, not {width} and {classes}.")
    if width * classes > MAX_ENTRIES:
        raise ValueError(
            f"{classes:,} classes on {width:,} features is past the limit of {MAX_ENTRIES:,} entries. "
            "Put a narrower Dense layer before the head."
        )
