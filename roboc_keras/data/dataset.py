"""What every source of data is loaded into."""

import dataclasses
import math
from collections.abc import Callable, Sequence
from dataclasses import KW_ONLY, dataclass, field
from functools import cached_property
from typing import Any

import numpy as np

from roboc_keras.data import description
from roboc_keras.data.keys import pixel_keys
from roboc_keras.data.names import outputs_of_labels, positions

SPLITS = ("train", "validation", "test")


@dataclass(frozen=True, eq=False)
class Split:
    """Labelled images. Only a test split says where they come from, in `files` and `rows`.

    Attributes:
        images: `(N, H, W, C)`, uint8 or float32 in [0, 1], perhaps memory-mapped.
        labels: int64 `(N,)`.
        files: If the images are files, their paths within the dataset's folder or zip, with forward slashes.
        rows: Each image's position in the data as it is stored.
    """

    images: np.ndarray
    labels: np.ndarray
    files: Sequence[str] | None = None
    rows: np.ndarray | None = None

    def __len__(self) -> int:
        return len(self.labels)

    def __repr__(self) -> str:
        return f"Split({self.images.dtype} images of shape {self.images.shape})"


@dataclass(frozen=True, eq=False)
class Dataset:
    """A split is None where the data has none, or where it was not asked for.

    Attributes:
        sketch: With `train`, a JSON value by which `load(trained_on=sketch)` knows `train` and `validation`.
        test_source: What `test` is: "test", "validation", "held-back tenth" or "all images".
        named: Whether this is a published set, loaded by name.
        labels_are_outputs: Whether the labels are a model's output indices, as in `adversarial.npz`.
        max_value: The stored value that became 1, unless the images are 8-bit or floats in [0, 1].
        held_back: How many images were kept out of `train` for testing, if the data has no splits of its own.
        can_be_tested: Whether the data holds anything besides training images.
    """

    name: str
    train: Split | None
    validation: Split | None
    test: Split | None
    classes: int
    class_names: tuple[str, ...] | None = None
    _: KW_ONLY
    sketch: dict[str, Any] | None = field(default=None, repr=False)
    test_source: str = "test"
    named: bool = False
    labels_are_outputs: bool = False
    max_value: float | None = None
    held_back: int | None = None
    can_be_tested: bool = True
    _find_copies: Callable[[], np.ndarray] | None = field(default=None, repr=False)

    @property
    def splits(self) -> dict[str, Split]:
        return {name: split for name in SPLITS if (split := getattr(self, name)) is not None}

    @property
    def image_shape(self) -> tuple[int, ...]:
        return next(iter(self.splits.values())).images.shape[1:]

    @cached_property
    def copies(self) -> np.ndarray | None:
        """For each test image, whether the training split stored beside it holds it too; None without one."""
        return self._find_copies() if self._find_copies else None

    def describe(self) -> str:
        """The size, value range, splits and classes in a few lines. Raises `ValueError` if plainly wrong."""
        names = self.class_names or [str(label) for label in range(self.classes)]
        images = {name: split.images for name, split in self.splits.items()}
        counts = {name: np.bincount(s.labels, minlength=self.classes) for name, s in self.splits.items()}
        description.require_usable(self.name, images, counts, names, self.max_value, self.held_back)
        lines = [
            f"Data: {self.name}",
            description.images_line(images, self.max_value),
            description.splits_line(counts, self.test_source, self.held_back),
            description.classes_line(counts, names),
        ]
        return "\n  ".join(lines)

    def matched_to(self, class_names: Sequence[str] | None, classes: int) -> Dataset:
        """The same images, with labels renumbered for a model of these names (or None) and outputs."""
        used = np.unique(np.concatenate([split.labels for split in self.splits.values()])).tolist()
        table = np.arange(self.classes)
        if self.class_names is None:
            known = None if self.labels_are_outputs else class_names
            table[used] = outputs_of_labels(self.name, used, known, classes)
        else:
            table[used] = positions(self.class_names, used, class_names, classes)
        if class_names is None and self.class_names and self.classes == classes:
            class_names = self.class_names if (table[used] == used).all() else None
        relabelled: dict[str, Any] = {
            name: dataclasses.replace(split, labels=table[split.labels])
            for name, split in self.splits.items()
        }
        names = tuple(class_names) if class_names else None
        return dataclasses.replace(self, classes=classes, class_names=names, **relabelled)


def as_pixels(images: np.ndarray) -> np.ndarray:
    """float32 images in [0, 1] from a split's `images`, or from a batch of them."""
    images = np.asarray(images)
    if images.dtype == np.uint8:
        return np.divide(images, 255, dtype=np.float32)
    return images.astype(np.float32, copy=False)


def count_copies(train: Split | np.ndarray, test: Split | np.ndarray) -> int:
    """How many images of `test` have the same pixels, at 8 bits, as some image of `train`."""
    known, tested = (part.images if isinstance(part, Split) else part for part in (train, test))
    if known.shape[1:] != tested.shape[1:]:
        raise ValueError(f"Images of shapes {known.shape[1:]} and {tested.shape[1:]} cannot be compared.")
    known, tested = (pixel_keys(x.reshape(len(x), 1, math.prod(x.shape[1:]), 1)) for x in (known, tested))
    return int(np.isin(tested, known).sum())
