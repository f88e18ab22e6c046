"""CIFAR-10 and CIFAR-100 from their original archives, binary or Python, packed or unpacked."""

import io
import pickle
import tarfile
import zlib
from collections.abc import Collection, Sequence
from pathlib import Path, PurePosixPath
from typing import Any, NamedTuple

import numpy as np

from roboc_keras.data.dataset import Split
from roboc_keras.data.pools import Source

_IMAGE_BYTES = 3 * 32 * 32
_DAMAGE = (
    *(OSError, EOFError, LookupError, TypeError, ValueError, AttributeError),
    *(tarfile.TarError, pickle.UnpicklingError, zlib.error),
)


class _Edition(NamedTuple):
    """One of the downloads: `archive` unpacks to `folder`, where the file `names` lists the classes."""

    archive: str
    folder: str
    names: str
    train: Sequence[str]
    test: Sequence[str]


_BATCHES = [f"data_batch_{number}" for number in range(1, 6)]
EDITIONS = {
    "cifar10": [
        _Edition(
            "cifar-10-binary",
            "cifar-10-batches-bin",
            "batches.meta.txt",
            [f"{batch}.bin" for batch in _BATCHES],
            ["test_batch.bin"],
        ),
        _Edition("cifar-10-python", "cifar-10-batches-py", "batches.meta", _BATCHES, ["test_batch"]),
    ],
    "cifar100": [
        _Edition("cifar-100-binary", "cifar-100-binary", "fine_label_names.txt", ["train.bin"], ["test.bin"]),
        _Edition("cifar-100-python", "cifar-100-python", "meta", ["train"], ["test"]),
    ],
}


def read_cifar(name: str, folders: Sequence[Path], splits: Collection[str]) -> Source | None:
    """The dataset from the first of `folders` that has it, or None."""
    for folder in folders:
        for edition in EDITIONS[name]:
            for spelling in (edition.folder, f"{edition.archive}.tar.gz", f"{edition.archive}.tar"):
                if (path := folder / spelling).exists():
                    try:
                        return _read(name, edition, path, splits)
                    except _DAMAGE as error:
                        raise ValueError(
                            f"{path} is not a whole {name} ({error}). Download it again."
                        ) from error
    return None


def _read(name: str, edition: _Edition, path: Path, splits: Collection[str]) -> Source:
    batches = {split: getattr(edition, split) for split in ("train", "test") if split in splits}
    contents = _contents(path, {edition.names}.union(*batches.values()))
    fine = "fine_" if name == "cifar100" else ""
    if edition.names.endswith(".txt"):
        names = contents[edition.names].decode().split()
    else:
        names = _unpickled(contents[edition.names])[f"{fine}label_names"]

    def batch(file: str) -> tuple[np.ndarray, np.ndarray]:
        content = contents.pop(file)
        if file.endswith(".bin"):  # Each record is one label, or a coarse and a fine one, then the image.
            records = np.frombuffer(content, np.uint8).reshape(-1, _IMAGE_BYTES + (2 if fine else 1))
            planes, labels = records[:, -_IMAGE_BYTES:], records[:, -_IMAGE_BYTES - 1]
        else:
            fields = _unpickled(content)
            planes, labels = fields["data"].values(), fields[f"{fine}labels"]
        images = planes.reshape(len(labels), 3, 32, 32).transpose(0, 2, 3, 1)
        if not 0 <= min(labels) <= max(labels) < len(names):
            raise ValueError(f"{file} has labels beyond its {len(names)} classes")
        return np.ascontiguousarray(images), np.array(labels, np.int64)

    found = {}
    for split, files in batches.items():
        images, labels = map(np.concatenate, zip(*map(batch, files), strict=True))
        found[split] = Split(images, labels)
    return Source.in_memory(name, found, names)


def _contents(path: Path, wanted: set[str]) -> dict[str, bytes]:
    """Archives are read into memory and never unpacked, so the paths inside them write nothing."""
    if path.is_dir():
        return {name: (path / name).read_bytes() for name in wanted}
    with tarfile.open(path) as archive:
        return {
            name: file.read()
            for member in archive
            if (name := PurePosixPath(member.name).name) in wanted
            and member.isfile()
            and (file := archive.extractfile(member))
        }


def _unpickled(content: bytes) -> dict[str, Any]:
    return _Unpickler(io.BytesIO(content), encoding="latin1").load()


class _Unpickler(pickle.Unpickler):
    """Runs no code from the file: `_Record` stands in for NumPy's constructors, and all else is refused."""

    def find_class(self, module: str, name: str) -> Any:
        if module.partition(".")[0] == "numpy" and name in ("_reconstruct", "ndarray", "dtype"):
            return _Record
        raise pickle.UnpicklingError(f"it asks for {module}.{name}, which has no place in it")


class _Record:
    def __init__(self, *_: object) -> None:
        self.state: Any = None

    def __setstate__(self, state: Any) -> None:
        self.state = state

    def values(self) -> np.ndarray:
        """An array's state ends with its bytes, which Python 2 wrote as a string."""
        content = self.state[-1]
        return np.frombuffer(content.encode("latin1") if isinstance(content, str) else content, np.uint8)
