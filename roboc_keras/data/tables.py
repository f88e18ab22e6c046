"""A dataset from CSV tables: of file names and labels, or of labels and pixels."""

import functools
import itertools
import math
import operator
import unicodedata
import warnings
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping, Sequence

import numpy as np

from roboc_keras.data import split_names
from roboc_keras.data.batches import sliced
from roboc_keras.data.cache import cached, cached_value
from roboc_keras.data.dataset import SPLITS
from roboc_keras.data.folders import ListedFiles
from roboc_keras.data.names import in_order, listed, normalised
from roboc_keras.data.pools import UNSPLIT, ArrayPool, Pool, Source
from roboc_keras.data.shapes import chunk_rows
from roboc_keras.data.table import NoLabelsError, Row, Table
from roboc_keras.data.tree import Folder, is_image


def read_tables(name: str, folder: Folder, paths: Sequence[str]) -> Source:
    """`paths` are CSV files in `folder`: one table, or one for each split."""
    return _source(name, _labelled_tables(folder, paths))


def read_split_tables(name: str, folders: Mapping[str, Folder]) -> Source:
    """Each split is a folder that holds its own table."""
    tables = {split: _labelled_tables(folder, folder.tables) for split, folder in folders.items()}
    return _source(name, {split: own.get(split) or next(iter(own.values())) for split, own in tables.items()})


def _source(name: str, tables: Mapping[str, Table]) -> Source:
    contents = {split: _Files(t) if t.file is not None else _Pixels(t) for split, t in tables.items()}
    counts = Counter(label for content in contents.values() for label in content.labels)
    _refuse_misspelt_labels(counts, name)
    names = in_order(counts)
    index = {label: number for number, label in enumerate(names)}
    pools: dict[str, Pool] = {}
    for split, content in contents.items():
        labels = np.array([index[label] for label in content.labels], np.int64)
        own = np.array(content.splits)
        if split == UNSPLIT and len(set(content.splits)) > 1:
            pools = {s: content.pool(s, own == s, labels) for s in SPLITS if s in content.splits}
        else:
            pools[split] = content.pool(split, np.ones(len(labels), bool), labels)
    return Source.opened(name, pools, len(names), names)


def _labelled_tables(folder: Folder, paths: Sequence[str]) -> dict[str, Table]:
    """The table of each split. It skips a contest's unlabelled `test.csv` and `sample_submission.csv`."""
    tables, skipped = {}, []
    for path in paths:
        try:
            table = Table(folder, path)
        except NoLabelsError as error:
            skipped.append(error)
            continue
        if len(paths) == 1 or "submission" not in split_names.words(table.stem):
            tables[table.stem] = table
    if not tables:
        raise skipped[0] if skipped else NoLabelsError(f"{folder.path} holds no table of labels.")
    for reason in skipped:
        warnings.warn(f"Skipped a table: {reason}", stacklevel=1)
    candidates = {stem: meaning for stem in tables if (meaning := split_names.parsed(stem))}
    found = split_names.assigned(candidates, f"{folder.path} has two tables")
    if len(found) > 1:
        return {split: tables[stem] for split, stem in found.items()}
    if len(tables) > 1:
        raise ValueError(
            f"{folder.path} has the tables {listed(list(tables))}. Give the path of one of them."
        )
    return {UNSPLIT: next(iter(tables.values()))}


def _refuse_misspelt_labels(counts: Counter[str], subject: str) -> None:
    """Refuse labels that look like misspellings of others. "a" and "A" count as two classes."""
    texts = [name for name in counts if not name.lstrip("-").isdecimal()]
    if texts and sum(counts[name] for name in texts) == len(texts) < counts.total() / 10:
        raise ValueError(f"{subject} has {listed(texts)} among labels that are numbers. Correct those rows.")
    spellings: dict[str, str] = {}
    for name in (name for name in counts if len(name) > 1):
        plain = " ".join(unicodedata.normalize("NFKC", name).casefold().rstrip(".\0").split())
        if (other := spellings.setdefault(plain, name)) != name:
            raise ValueError(
                f"{subject} has the labels {other!r} and {name!r}. Spell them alike if they are one class, "
                "and further apart if they are two."
            )


class _Files:
    """A table that names image files: by a path, a bare name, or a name without its suffix."""

    def __init__(self, table: Table) -> None:
        self.table = table
        stated = split_names.parsed(table.stem)
        entries: dict[tuple[str, str], str] = {}
        for row in table.rows():
            label, split = table.label_of(row), table.split_of(row)
            path = self._located(row, split or (stated.split if stated else ""))
            if (earlier := entries.setdefault((path, split), label)) != label:
                raise table.refusal(row, f"{path} has two labels, {earlier!r} and {label!r}. Give it one")
        self.paths, self.splits = zip(*entries, strict=True)
        self.labels = list(entries.values())

    def pool(self, split: str, rows: np.ndarray, labels: np.ndarray) -> Pool:
        paths = list(itertools.compress(self.paths, rows))
        return ListedFiles((self.table.path, split), self.table.folder, paths, labels[rows])

    def _located(self, row: Row, split: str) -> str:
        assert self.table.file is not None
        text = row.cells[self.table.file].strip().replace("\\", "/")
        if path := self.table.folder.find(text):
            return path
        parts = _parts(text)
        # The table may leave out the first folders of a path, or give those of another machine.
        found = [
            (known, path)
            for known, path in self._index.get(tuple(parts[-2:]), ())
            if all(a == b for a, b in zip(known[-2::-1], parts[-2::-1], strict=False))
        ]
        if len(found) > 1:
            found = [(known, path) for known, path in found if _split_of(known[0]) == split] or found
        if len(found) > 1:
            choices = listed([path for _, path in found], most=3)
            raise self.table.refusal(row, f"{text!r} may be any of {choices}. Give its folder too")
        if not found:
            raise self.table.refusal(row, f"there is no image {text!r} in {self.table.folder.path}")
        return found[0][1]

    @functools.cached_property
    def _index(self) -> dict[tuple[str, ...], list[tuple[list[str], str]]]:
        """Every image under the table's folder, by its name and its last folder, with and without suffix."""
        index = defaultdict(list)
        for path in filter(is_image, self.table.folder.walk(set())):
            parts = _parts(path.removeprefix(str(self.table.folder.path)))
            names = parts[-1], parts[-1].rpartition(".")[0]
            for key in {(*folders, name) for folders in ([], parts[-2:-1]) for name in names}:
                index[key].append((parts, path))
        return index


def _parts(path: str) -> list[str]:
    return [part for part in normalised(path).replace("\\", "/").split("/") if part not in ("", ".")]


@functools.lru_cache(64)
def _split_of(folder: str) -> str | None:
    meaning = split_names.parsed(folder)
    return meaning.split if meaning else None


class _Pixels:
    """A table with one square grey image in each row. It is parsed once, into the cache."""

    def __init__(self, table: Table) -> None:
        self.table, self.side = table, math.isqrt(len(table.pixels))
        if self.side**2 != len(table.pixels):
            raise ValueError(
                f"{table.path} has {len(table.pixels):,} columns of pixels beside its labels, which is not a "
                "square grey image. The shape of any other cannot be known: save it as an .npz."
            )
        self.state = table.folder.state([table.path])
        texts = cached_value(
            (table.path, "labels"),
            self.state,
            lambda: [(table.label_of(row), table.split_of(row)) for row in table.rows()],
        )
        self.labels, self.splits = texts.T.tolist()
        if not table.has_header and len(set(self.labels)) == 1:
            raise ValueError(
                f"{table.path} has no header, and its first column is constant, so may not be the labels. "
                "Add a header, with their column named 'label'."
            )
        self.values = cached((table.path, "values"), self.state, len(self.labels), self._parsed)
        self.are_bytes = bool(cached_value((table.path, "bytes"), self.state, self._are_bytes))

    def pool(self, split: str, rows: np.ndarray, labels: np.ndarray) -> Pool:
        return _PixelPool(self, split, np.flatnonzero(rows), labels[rows])

    def _parsed(self) -> Iterator[np.ndarray]:
        pixels = operator.itemgetter(*self.table.pixels)
        for row in self.table.rows():
            try:
                yield np.array(pixels(row.cells), np.float32).reshape(1, self.side, self.side, 1)
            except ValueError as error:
                raise self.table.refusal(row, f"a pixel is not a number ({error})") from error

    def _are_bytes(self) -> bool:
        chunks = sliced(self.values, chunk_rows(self.values.shape[1:]))
        return all((np.rint(chunk).clip(0, 255) == chunk).all() for chunk in chunks)


class _PixelPool(ArrayPool):
    def __init__(self, pixels: _Pixels, split: str, rows: np.ndarray, labels: np.ndarray) -> None:
        self.pixels, self.rows, self.labels = pixels, rows, labels
        self.identity, self.state = (pixels.table.path, split), pixels.state

    def __str__(self) -> str:
        return self.pixels.table.path

    def natural_shape(self) -> Sequence[int]:
        return self.pixels.values.shape[1:]

    def _read(self, rows: int) -> Iterator[np.ndarray]:
        for chunk in sliced(self.rows, rows):
            values = np.asarray(self.pixels.values[chunk])
            yield values.astype(np.uint8) if self.pixels.are_bytes else values
