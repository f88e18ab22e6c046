"""The lines of `Dataset.describe`, and the faults that stop it. `images` and `counts` are given by split."""

from collections.abc import Mapping, Sequence

import numpy as np

from roboc_keras.data.depth import REMEDY
from roboc_keras.data.names import listed
from roboc_keras.data.shapes import chunk_rows

_NEARLY_BLACK = 16 / 255
_SAMPLED = 256
_CLASSES_SHOWN = 12
BySplit = Mapping[str, np.ndarray]


def require_usable(
    name: str,
    images: BySplit,
    counts: BySplit,
    names: Sequence[str],
    max_value: float | None,
    held_back: int | None,
) -> None:
    for split, pixels in images.items():
        # The whole split is read only if a sample is dark.
        dark = not max_value and _range(_sample(pixels))[1] <= _NEARLY_BLACK
        if dark and (brightest := _range(pixels)[1]) <= _NEARLY_BLACK:
            raise ValueError(
                f"The {split} images of {name} are nearly black: the brightest value is {brightest:.3g} of 1 "
                f"({255 * brightest:.3g} of 255). {REMEDY}."
            )
    if "train" not in counts:
        return
    if np.count_nonzero(counts["train"]) < 2:
        raise ValueError(f"Training needs images of two classes or more, but {name} has only one.")
    if held_back == 0:
        raise ValueError(f"{name} has too few different images to hold a tenth back for testing.")
    for split, tally in counts.items():
        if untrained := [names[int(label)] for label in np.flatnonzero((tally > 0) & (counts["train"] == 0))]:
            raise ValueError(
                f"{name} has {split} images of {listed(untrained)}, but no training images of them. "
                "Add some, or leave those classes out."
            )
    first = images["train"][0]
    if (_sample(images["train"]) == first).all() and all((each == first).all() for each in images["train"]):
        raise ValueError(f"Every training image of {name} is the same. Check how they were saved.")


def images_line(images: BySplit, max_value: float | None) -> str:
    height, width, channels = next(iter(images.values())).shape[1:]
    colour = {1: "grey", 3: "colour"}.get(channels, f"{channels} channels")
    ranges = np.array([_range(_sample(pixels)) for pixels in images.values()])
    scale = f" (1 is the stored value {max_value:g})" if max_value else ""
    return f"Images: {height} x {width}, {colour}, values {ranges.min():.3g} to {ranges.max():.3g}{scale}"


def splits_line(counts: BySplit, test_source: str, held_back: int | None) -> str:
    parts = [f"{split} {tally.sum():,}" for split, tally in counts.items()]
    if "test" in counts and test_source != "test":
        parts[-1] += f" ({test_source})"
    elif held_back:
        parts.append(f"held back for testing {held_back:,}")
    return f"Splits: {', '.join(parts)}"


def classes_line(counts: BySplit, names: Sequence[str]) -> str:
    split, tally = next(iter(counts.items()))

    def shown(labels: np.ndarray) -> str:
        return ", ".join(f"{names[label]} ({tally[label]:,})" for label in labels)

    if len(tally) <= _CLASSES_SHOWN:
        return f"{len(tally)} classes, with their {split} images: {shown(np.arange(len(tally)))}"
    order = np.argsort(-tally, kind="stable")
    ends = f"{shown(order[:4])}, ..., {shown(order[-4:])}"
    return f"{len(tally):,} classes, from most {split} images to fewest: {ends}"


def _sample(images: np.ndarray) -> np.ndarray:
    count = min(len(images), _SAMPLED, chunk_rows(images.shape[1:]))
    return images[np.linspace(0, len(images) - 1, count).astype(np.int64)]


def _range(images: np.ndarray) -> tuple[float, float]:
    white = 255 if images.dtype == np.uint8 else 1
    return float(images.min()) / white, float(images.max()) / white
