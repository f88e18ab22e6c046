"""What every source of data is loaded into."""

import warnings
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from roboc_keras.data.names import positions

SPLITS = ("train", "validation", "test")


@dataclass(frozen=True, eq=False)
class Split:
    """`images`: `(N, H, W, C)`, uint8 or float32 in [0, 1], perhaps memory-mapped. `labels`: int64 `(N,)`."""

    images: np.ndarray
    labels: np.ndarray

    def __len__(self) -> int:
        return len(self.labels)

    def __repr__(self) -> str:
        return f"Split({self.images.dtype} images of shape {self.images.shape})"


@dataclass(frozen=True, eq=False)
class Dataset:
    """A split is None where the data has none, or where it was not asked for."""

    name: str
    train: Split | None
    validation: Split | None
    test: Split | None
    classes: int
    class_names: tuple[str, ...] | None = None

    @classmethod
    def of(
        cls, name: str, splits: Mapping[str, Split], classes: int, class_names: Sequence[str] | None
    ) -> "Dataset":
        train, validation, test = map(splits.get, SPLITS)
        return cls(name, train, validation, test, classes, tuple(class_names) if class_names else None)

    @property
    def splits(self) -> dict[str, Split]:
        return {name: split for name in SPLITS if (split := getattr(self, name)) is not None}

    @property
    def image_shape(self) -> tuple[int, ...]:
        return next(iter(self.splits.values())).images.shape[1:]

    def matched_to(self, class_names: Sequence[str] | None, classes: int) -> "Dataset":
        """The same images, labelled as a model with these names (or None) and `classes` outputs counts."""
        used = np.unique(np.concatenate([split.labels for split in self.splits.values()]))
        table = np.arange(self.classes)
        if self.class_names is not None:
            table[used] = positions(self.class_names, used.tolist(), class_names, classes)
        elif used[-1] >= classes:
            raise ValueError(f"{self.name} has labels up to {used[-1]}, but the model has {classes} classes.")
        relabelled = {name: Split(split.images, table[split.labels]) for name, split in self.splits.items()}
        if class_names is None and self.classes == classes:
            class_names = self.class_names
        return Dataset.of(self.name, relabelled, classes, class_names)


def as_pixels(images: np.ndarray) -> np.ndarray:
    """float32 images in [0, 1] from a split's `images`, or from a batch of them."""
    images = np.asarray(images)
    if images.dtype == np.uint8:
        return np.divide(images, 255, dtype=np.float32)
    return images.astype(np.float32, copy=False)


def sources(name: str, wanted: Collection[str], available: Collection[str]) -> dict[str, str]:
    """For each of the `wanted` splits that can be had, which of the `available` ones provides it."""
    if found := {split: split for split in SPLITS if split in wanted and split in available}:
        return found
    if "test" in wanted and "validation" in available:
        warnings.warn(
            f"{name} has no test split, so its validation split stands in. That flatters a model whose best "
            "epoch was chosen on it.",
            stacklevel=1,
        )
        return {"test": "validation"}
    raise ValueError(
        f"{name} has no {' or '.join(wanted)} split, only {', '.join(available) or 'unlabelled data'}."
    )
