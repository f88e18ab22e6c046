"""Image classification sets through tensorflow-datasets, which is imported only when one is needed."""

import difflib
import operator
import threading
from collections.abc import Collection, Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np

from roboc_keras.data.batches import decoded
from roboc_keras.data.cache import cached, stamp
from roboc_keras.data.dataset import SPLITS, Dataset, Split, sources
from roboc_keras.data.images import Encoded, natural_shape
from roboc_keras.data.shapes import SURVEYED, Request, typical_shape

CLASSICS = ("mnist", "fashion_mnist", "cifar10", "cifar100")
PATIENCE_SECONDS = 10


def read_catalog(name: str, data_dir: Path | None, request: Request, splits: Collection[str]) -> Dataset:
    builder = _builder(name, data_dir)
    image_key, label_key = _keys(name, builder.info)
    if not builder.is_prepared():
        _prepare(name, builder, data_dir)
    stored = {
        split: _Stored(builder, split, image_key, label_key)
        for split in SPLITS
        if split in builder.info.splits
    }
    # Sets made for a contest mark their hidden labels with -1.
    stored = {split: data for split, data in stored.items() if data.is_labelled()}
    wanted = sources(name, splits, stored)
    shape = request.shape(next(iter(stored.values())).natural_shape)
    label = builder.info.features[label_key]
    found = {split: stored[source].load(shape) for split, source in wanted.items()}
    return Dataset.of(name, found, label.num_classes, label.names)


def is_prepared(name: str, data_dir: Path | None) -> bool:
    return bool(_builder(name, data_dir).is_prepared())


def _builder(name: str, data_dir: Path | None) -> Any:
    import tensorflow_datasets as tfds

    known = [*tfds.list_builders(with_community_datasets=False), "fashion_mnist_sample"]
    family = name.replace(":", "/").partition("/")[0]
    # TFDS would look an unknown name up in its community register, which is on the network.
    if family not in known and not (Path(data_dir or tfds.core.constants.DATA_DIR) / family).is_dir():
        close = difflib.get_close_matches(family.lower(), known, n=1)
        hint = f"Did you mean {close[0]!r}?" if close else f"Try one of {', '.join(CLASSICS)}."
        raise ValueError(f"There is no dataset, folder or file named {name!r}. {hint}")
    try:
        if family in known:
            return tfds.builder(name, data_dir=data_dir)
        return tfds.core.read_only_builder.builder_from_files(name, data_dir=data_dir)
    except Exception as error:  # Each builder is its own code, with its own errors.
        raise ValueError(f"tensorflow-datasets cannot open {name!r}: {_gist(error)}") from error


def _keys(name: str, info: Any) -> tuple[str, str]:
    import tensorflow_datasets as tfds

    features = dict(info.features.items()) if isinstance(info.features, tfds.features.FeaturesDict) else {}
    for keys in (info.supervised_keys, ("image", "label")):
        match [features.get(key) for key in keys or () if isinstance(key, str)]:
            case [tfds.features.Image() as image, tfds.features.ClassLabel()] if image.np_dtype != np.float32:
                return keys
    raise ValueError(f"{name} is not a set of images with one class each; it has {', '.join(features)}.")


def _prepare(name: str, builder: Any, data_dir: Path | None) -> None:
    import tensorflow_datasets as tfds

    root = Path(builder.data_dir_root)
    files = {url: info.filename or url.rpartition("/")[2] for url, info in (builder.url_infos or {}).items()}
    manual = root / "downloads" / "manual"
    if data_dir and any((data_dir / file).exists() for file in files.values()):
        manual = data_dir
    missing = [url for url, file in files.items() if not (manual / file).exists()]
    advice = (
        f"Put {', '.join(files[url] for url in missing[:8])}{' and the rest' * (len(missing) > 8)} "
        f"(from {missing[0].rpartition('/')[0]}/) in {data_dir or manual}, or in --data_dir."
        if missing
        else f"Check the files in {manual}."
    )
    if name == "fashion_mnist":
        advice += " On Debian or Ubuntu, `apt install dataset-fashion-mnist` is enough."
    # The record lists every variant's files, so with some in place the others may not be needed.
    if missing and (len(missing) == len(files) or not builder.BUILDER_CONFIGS) and not _reachable(missing[0]):
        raise OSError(f"{name} is not on this machine and cannot be downloaded. {advice}")
    try:
        builder.download_and_prepare(
            download_config=tfds.download.DownloadConfig(manual_dir=manual, try_download_gcs=False)
        )
    except Exception as error:
        raise OSError(f"tensorflow-datasets could not prepare {name}: {_gist(error)} {advice}") from error


def _reachable(url: str) -> bool:
    """TFDS sets no time limit on a connection, and a timeout alone would not cover the name look-up."""
    import requests

    answered = threading.Event()

    def ask() -> None:
        with suppress(OSError), requests.get(url, stream=True, timeout=PATIENCE_SECONDS) as response:
            response.raise_for_status()
            answered.set()

    thread = threading.Thread(target=ask, daemon=True)
    thread.start()
    thread.join(PATIENCE_SECONDS)
    return answered.is_set()


def _gist(error: Exception) -> str:
    return " ".join(str(error).split())[:500].rstrip(".") + "."


class _Stored:
    """One prepared split. Its images are decoded like a user's files, and not by TensorFlow."""

    def __init__(self, builder: Any, split: str, image_key: str, label_key: str) -> None:
        self.builder, self.split, self.image_key, self.label_key = builder, split, image_key, label_key
        self.count = builder.info.splits[split].num_examples
        self.identity = str(builder.data_dir), split
        self.state = stamp(Path(builder.data_dir) / "dataset_info.json")

    def is_labelled(self) -> bool:
        def first_label() -> Iterator[np.ndarray]:
            yield next(self._column(self.label_key))[:1]

        # Cached, because starting TFDS's pipeline takes longer than all else in a repeated load.
        return self.count > 0 and cached((self.identity, "first label"), self.state, 1, first_label)[0] >= 0

    def natural_shape(self) -> tuple[int, ...]:
        declared = self.builder.info.features[self.image_key].shape
        if None not in declared and declared[2] in (1, 3):
            return declared
        contents = next(self._column(self.image_key))
        height, width, _ = typical_shape([natural_shape(Encoded(self.builder.name, c)) for c in contents])
        return height, width, 1 if declared[2] == 1 else 3

    def load(self, shape: tuple[int, int, int]) -> Split:
        def files() -> Iterator[Encoded]:
            contents = (content for batch in self._in_order(self.image_key) for content in batch)
            for index, content in enumerate(contents):
                yield Encoded(f"image {index} of {self.builder.name}'s {self.split} split", content)

        labels = cached(
            (self.identity, "labels"), self.state, self.count, lambda: self._in_order(self.label_key)
        )
        images = cached((self.identity, shape), self.state, self.count, lambda: decoded(files(), shape))
        return Split(images, np.array(labels, np.int64))

    def _in_order(self, key: str) -> Iterator[np.ndarray]:
        """TFDS stores examples by the hash of a key. For the classics that key is the original position.

        Undoing it makes "the first 1,000 test images" the same ones as in the archives and in papers.
        """
        from tensorflow_datasets.core.hashing import Hasher

        if self.builder.name not in CLASSICS:
            return self._column(key)
        positions = sorted(range(self.count), key=Hasher(self.split).hash_key)
        return iter([np.concatenate(list(self._column(key)))[np.argsort(positions)]])

    def _column(self, key: str) -> Iterator[np.ndarray]:
        import tensorflow_datasets as tfds

        examples = self.builder.as_dataset(
            split=self.split,
            decoders={self.image_key: tfds.decode.SkipDecoding()},
            read_config=tfds.ReadConfig(interleave_cycle_length=1, try_autocache=False),
        )
        return examples.map(operator.itemgetter(key)).batch(SURVEYED).as_numpy_iterator()
