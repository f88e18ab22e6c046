"""The private names of tensorflow-datasets that we use. It is slow to import, so each function does that."""

from pathlib import Path
from typing import Any


def default_data_dir() -> Path:
    from tensorflow_datasets.core import constants

    return Path(constants.DATA_DIR)


def prepared_builder(name: str, data_dir: Path | None) -> Any:
    """The builder of a dataset that is already prepared. Unlike `tfds.builder`, it never asks the network."""
    from tensorflow_datasets.core import read_only_builder

    return read_only_builder.builder_from_files(name, data_dir=data_dir)


def storage_order(split: str, count: int) -> list[int]:
    """The keys 0 to `count` - 1, in the order in which their examples are stored: that of a salted hash."""
    from tensorflow_datasets.core.hashing import Hasher

    return sorted(range(count), key=Hasher(split).hash_key)
