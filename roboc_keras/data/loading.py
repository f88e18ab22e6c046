"""From a name or a path to a dataset."""

from collections.abc import Collection
from pathlib import Path

import numpy as np

from roboc_keras.data.dataset import SPLITS, Dataset, Split
from roboc_keras.data.idx import CLASS_NAMES, read_idx


def load(
    name_or_path: str | Path,
    *,
    data_dir: str | Path | None = None,
    image_size: tuple[int, int] | None = None,
    channels: int | None = None,
    splits: Collection[str] = SPLITS,
    trained_on: bool = False,
) -> Dataset:
    name = str(name_or_path)
    if name == "fashion_mnist_sample":
        with np.load(Path(__file__).parent / "sample" / "fashion_mnist.npz") as arrays:
            found = {
                split: Split(arrays[f"x_{split}"], arrays[f"y_{split}"].astype(np.int64))
                for split in ("train", "test")
                if split in splits
            }
        return Dataset.of(name, found, 10, CLASS_NAMES["fashion_mnist"])
    folders = [Path(data_dir)] if data_dir else [Path("/usr/share/datasets/fashion-mnist")]
    if name in CLASS_NAMES and (dataset := read_idx(name, folders, splits)):
        return dataset
    raise ValueError(f"There is no dataset {name!r}.")
