"""Image classification sets through tensorflow-datasets, which is imported only when one is needed."""

import difflib
import itertools
import threading
from collections.abc import Iterable, Iterator
from contextlib import suppress
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import tensorflow as tf

from roboc_keras.data import split_names
from roboc_keras.data.batches import sliced
from roboc_keras.data.cache import cached, stamp
from roboc_keras.data.dataset import SPLITS
from roboc_keras.data.images import Encoded, natural_shape
from roboc_keras.data.pools import FilePool, Source
from roboc_keras.data.shapes import SURVEYED, typical_shape
from roboc_keras.internals.tfds import default_data_dir, prepared_builder, storage_order

CLASSICS = ("mnist", "fashion_mnist", "cifar10", "cifar100")
PATIENCE_SECONDS = 10


def read_catalog(name: str, data_dir: Path | None) -> Source:
    builder = _builder(name, data_dir)
    image_key, label_key = _keys(name, builder.info)
    if not builder.is_prepared():
        _prepare(name, builder, data_dir)
    candidates = {split: meaning for split in builder.info.splits if (meaning := split_names.parsed(split))}
    # Variants such as `train_10pct` are passed over where there is a choice.
    kinds = [meaning.split for meaning in candidates.values()]
    candidates = {
        s: meaning
        for s, meaning in candidates.items()
        if s in (*SPLITS, "val") or kinds.count(meaning.split) == 1
    }
    pools = {
        split: _Stored(builder, spelling, image_key, label_key)
        for split, spelling in split_names.assigned(candidates, f"{name} has two names").items()
    }
    # Sets made for a contest mark their hidden labels with -1.
    labelled = {split: pool for split, pool in pools.items() if pool.is_labelled()}
    label = builder.info.features[label_key]
    return Source.opened(name, labelled, label.num_classes, label.names, named=True)


def is_prepared(name: str, data_dir: Path | None) -> bool:
    return bool(_builder(name, data_dir).is_prepared())


def _builder(name: str, data_dir: Path | None) -> Any:
    import tensorflow_datasets as tfds

    known = [*tfds.list_builders(with_community_datasets=False), "fashion_mnist_sample"]
    family = name.replace(":", "/").partition("/")[0]
    # TFDS would look an unknown name up in its community register, which is on the network.
    if family not in known and not ((data_dir or default_data_dir()) / family).is_dir():
        close = difflib.get_close_matches(family.lower(), known, n=1)
        hint = f"Did you mean {close[0]!r}?" if close else f"Try one of {', '.join(CLASSICS)}."
        raise ValueError(f"There is no dataset, folder or file named {name!r}. {hint}")
    try:
        if family in known:
            return tfds.builder(name, data_dir=data_dir)
        return prepared_builder(name, data_dir)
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
    # `url_infos` lists the files of every config, so those that are missing may not be needed.
    if missing and (len(missing) == len(files) or not builder.BUILDER_CONFIGS) and not _reachable(missing[0]):
        raise OSError(f"{name} is not on this machine and cannot be downloaded. {advice}")
    try:
        builder.download_and_prepare(
            download_config=tfds.download.DownloadConfig(manual_dir=manual, try_download_gcs=False)
        )
    except Exception as error:
        raise OSError(f"tensorflow-datasets could not prepare {name}: {_gist(error)} {advice}") from error


def _reachable(url: str) -> bool:
    """Whether `url` answers in time. TFDS would wait for ever, and a timeout does not cover the DNS query."""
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


class _Stored(FilePool):
    """One prepared split. Its images are decoded like a user's files, and not by TensorFlow."""

    def __init__(self, builder: Any, split: str, image_key: str, label_key: str) -> None:
        self.builder, self.split, self.image_key, self.label_key = builder, split, image_key, label_key
        self.count = builder.info.splits[split].num_examples
        self.identity = str(builder.data_dir), split
        self.state = stamp(Path(builder.data_dir) / "dataset_info.json")

    @cached_property
    def labels(self) -> np.ndarray:  # type: ignore[override]
        stored = cached(
            (self.identity, "labels"), self.state, self.count, lambda: self._in_order(self.label_key)
        )
        return np.array(stored, np.int64)

    def is_labelled(self) -> bool:
        return self.count > 0 and bool(
            self._cached("first label", lambda: next(self._column(self.label_key))[0]) >= 0
        )

    def natural_shape(self) -> tuple[int, ...]:
        declared = self.builder.info.features[self.image_key].shape
        if None not in declared and declared[2] in (1, 3):
            return declared
        height, width, _ = typical_shape([natural_shape(file) for file in self._sample()])
        return height, width, 1 if declared[2] == 1 else 3

    def _has_usual_range(self) -> bool:
        return bool(self.builder.info.features[self.image_key].np_dtype == np.uint8)

    def _sample(self) -> Iterable[Encoded]:
        return (Encoded(self.builder.name, content) for content in next(self._column(self.image_key)))

    def _files(self) -> Iterable[Encoded]:
        for index, content in enumerate(itertools.chain.from_iterable(self._in_order(self.image_key))):
            yield Encoded(f"image {index} of {self.builder.name}'s {self.split} split", content)

    def _in_order(self, key: str) -> Iterator[np.ndarray]:
        """TFDS stores examples by the hash of a key. For the classics that key is the original position.

        Undoing it makes "the first 1,000 test images" the same ones as in the archives and in papers.
        """
        if self.builder.name not in CLASSICS:
            return self._column(key)
        positions = storage_order(self.split, self.count)
        return iter([np.concatenate(list(self._column(key)))[np.argsort(positions)]])

    def _column(self, key: str) -> Iterator[np.ndarray]:
        """The labels or the encoded images, a batch at a time. TFDS would parse each record on its own."""
        wanted = {key: tf.io.FixedLenFeature((), tf.string if key == self.image_key else tf.int64)}
        try:
            count = 0
            for records in self._records():
                count += len(records)
                yield tf.io.parse_example(records, wanted)[key].numpy()
            if count != self.count:
                raise ValueError(f"it has {count:,} of its {self.count:,} examples")
        except Exception as error:  # TensorFlow and each file format have their own errors.
            raise ValueError(
                f"Cannot read the {self.split} split in {self.builder.data_dir}: {_gist(error)} "
                "Delete that folder and prepare it again."
            ) from error

    def _records(self) -> Iterable[Any]:
        import tensorflow_datasets as tfds

        if self.builder.info.file_format in (None, tfds.core.FileFormat.TFRECORD):
            files = self.builder.info.splits[self.split].filepaths
            return tf.data.TFRecordDataset([*map(str, files)]).batch(SURVEYED)
        raw = tfds.decode.DeserializeMethod.RAW_BYTES
        records = self.builder.as_data_source(split=self.split, deserialize_method=raw)
        return ([records[row] for row in rows] for rows in sliced(np.arange(self.count), SURVEYED))
