"""Time to open a dataset and read one shuffled epoch of float batches, beside the usual loader for it.

With --large, the time and peak memory of doing so with 500,000 images of 32 × 32, ten times CIFAR-10.
"""

import argparse
import contextlib
import gzip
import io
import os
import sys
import tempfile
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any
from unittest import mock

import keras
import numpy as np
import tensorflow_datasets as tfds
from PIL import Image

import roboc_keras as rk
from benchmarks import timing

BATCH = 128


def sample(count: int, size: tuple[int, int]) -> Iterator[np.ndarray]:
    """Real images in colour, with a little noise so that they compress like photos."""
    grey = rk.data.load("fashion_mnist_sample", splits=["train"]).train.images[..., 0]
    random = np.random.default_rng(0)
    for index in range(count):
        image = np.asarray(Image.fromarray(np.dstack(grey[[index % 5000, 1, 2]])).resize(size))
        yield image // 8 * 7 + random.integers(0, 16, image.shape, np.uint8)


def write_folders(root: Path, count: int, size: tuple[int, int], distinct: int) -> Path:
    """Beyond the first `distinct` files, the rest are hard links."""
    paths = [root / "train" / str(index % 10) / f"{index}.jpg" for index in range(count)]
    for path in paths[:10]:
        path.parent.mkdir(parents=True)
    for path, image in zip(paths, sample(distinct, size), strict=False):
        Image.fromarray(image).save(path)
    for index in range(distinct, count):
        os.link(paths[index % distinct], paths[index])
    return root


def write_npz(path: Path, count: int) -> Path:
    """The repeats are a view, so that writing takes no memory of its own."""
    images = np.stack(list(sample(100, (32, 32))))
    repeated = (
        np.broadcast_to(images[0], (count, 32, 32, 3)) if count > 10**5 else images[np.arange(count) % 100]
    )
    np.savez(path, x_train=repeated, y_train=np.arange(count) % 10)
    return path


def write_tfds(root: Path, count: int) -> str:
    class Thumbnails(tfds.core.GeneratorBasedBuilder):
        __module__ = "benchmarks"  # TFDS looks for the builder's package, and `__main__` is none.
        VERSION = tfds.core.Version("1.0.0")

        def _info(self) -> tfds.core.DatasetInfo:
            image, label = tfds.features.Image(shape=(32, 32, 3)), tfds.features.ClassLabel(num_classes=10)
            features = tfds.features.FeaturesDict({"image": image, "label": label})
            return self.dataset_info_from_configs(features=features)

        def _split_generators(self, _: object) -> dict[str, Any]:
            return {"train": self._generate_examples()}

        def _generate_examples(self) -> Iterator[tuple[int, dict[str, Any]]]:
            for index, image in enumerate(sample(count, (32, 32))):
                Image.fromarray(image).save(file := io.BytesIO(), "PNG")
                yield index, {"image": io.BytesIO(file.getvalue()), "label": index % 10}

    tfds.disable_progress_bar()
    with contextlib.redirect_stdout(None):
        Thumbnails(data_dir=root).download_and_prepare()
    return "thumbnails"


def read_epoch(images: np.ndarray) -> None:
    order = np.random.default_rng(0).permutation(len(images))
    for start in range(0, len(order), BATCH):
        rk.data.as_pixels(images[order[start : start + BATCH]])


def ours(source: str | Path, **options: Any) -> None:
    read_epoch(rk.data.load(source, splits=["train"], **options).train.images)


def keras_folders(root: Path, size: tuple[int, int]) -> None:
    batches = keras.utils.image_dataset_from_directory(
        root / "train", batch_size=BATCH, image_size=size, verbose=False
    )
    for _ in batches.map(lambda images, _: images / 255):
        pass


def idx_by_hand() -> None:
    """Needs Debian's dataset-fashion-mnist."""
    with gzip.open(rk.data.lookup.DEBIAN_FOLDER / "train-images-idx3-ubyte.gz") as file:
        read_epoch(np.frombuffer(file.read(), np.uint8, offset=16).reshape(-1, 28, 28, 1))


def plain_tfds(name: str, root: Path) -> None:
    batches = tfds.load(name, split="train", data_dir=root, download=False).shuffle(1024).batch(BATCH)
    for _ in batches.map(lambda batch: batch["image"] / 255).prefetch(2):
        pass


def compare(root: Path, count: int) -> None:
    def row(data: str, peer_name: str, peer: Callable[[], None], source: str | Path, **options: Any) -> None:
        load = partial(ours, source, **options)

        def first_load() -> None:
            with mock.patch.dict(os.environ, ROBOC_CACHE_DIR=tempfile.mkdtemp(dir=root)):
                load()

        times = timing.race({"first": first_load, timing.OURS: load, f"`{peer_name}`": peer}, rounds=5)
        first = times.pop("first")
        timing.row(data, times, f"{times[f'`{peer_name}`'] / first:.2f}×")

    timing.header("Ratio the first time, which fills our cache")
    peer = "image_dataset_from_directory"
    small = write_folders(root / "small", count, (32, 32), distinct=min(count, 1000))
    row(f"{count:,} JPEGs, 32 × 32", peer, lambda: keras_folders(small, (32, 32)), small)
    photos = write_folders(root / "photos", count // 50, (1600, 1200), distinct=10)
    label = f"{count // 50:,} JPEGs, 1600 × 1200 to 64 × 64"
    row(label, peer, lambda: keras_folders(photos, (64, 64)), photos, image_size=64)
    npz = write_npz(root / "data.npz", count)
    row(f"{count:,} images, .npz", "numpy.load", lambda: read_epoch(np.load(npz)["x_train"]), npz)
    if rk.data.lookup.DEBIAN_FOLDER.exists():
        row("60,000 images, IDX archives", "gzip.open", idx_by_hand, "fashion_mnist")
    name = write_tfds(root / "tfds", count)
    label = f"{count:,} images, prepared by TFDS"
    row(label, "tfds.load", lambda: plain_tfds(name, root / "tfds"), name, data_dir=root / "tfds")


def peak_mebibytes() -> float:
    import resource

    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / (2**20 if sys.platform == "darwin" else 2**10)


def large(root: Path, count: int = 500_000) -> None:
    rk.data.load("fashion_mnist_sample")
    print(f"Peak memory after the imports: {peak_mebibytes():,.0f} MiB\n")
    print("| Data | Pixels, MiB | First load, s | Cached load, s | Peak memory so far, MiB |")
    print("|---|---|---|---|---|")
    for kind, write in (
        (".npz", lambda: write_npz(root / "data.npz", count)),
        ("JPEG folders", lambda: write_folders(root / "folders", count, (32, 32), distinct=1000)),
    ):
        source = write()
        first, later = (timing.seconds(partial(rk.data.load, source)) for _ in range(2))
        size, peak = count * 32 * 32 * 3 / 2**20, peak_mebibytes()
        print(f"| {count:,} images, {kind} | {size:,.0f} | {first:.1f} | {later:.2f} | {peak:,.0f} |")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--images", type=int, default=5000, help="size of the compared sets, at least 500")
    parser.add_argument("--large", action="store_true", help="needs 5 GB of temporary disk; not on Windows")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        os.environ["ROBOC_CACHE_DIR"] = folder
        large(Path(folder)) if options.large else compare(Path(folder), options.images)


if __name__ == "__main__":
    main()
