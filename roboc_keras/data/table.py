"""One CSV file: finding its header and columns, and reading its rows."""

import csv
import io
import itertools
import os
import re
import zipfile
import zlib
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

from roboc_keras.data import split_names
from roboc_keras.data.names import listed, normalised
from roboc_keras.data.tree import Folder, is_image

MAX_LINES = 20_000_000
MAX_LINE_CHARACTERS = 2**24
_SEARCHED_LINES = 30
_FEWEST_PIXELS = 16
# Column names, without case, digits or separators, in order of preference.
_LABELS = (
    *("label", "labels", "class", "classname", "labelname", "category", "target", "classid", "labelid"),
    *("categoryid", "y", "digit", "species", "breed", "diagnosis", "dx"),
)
_FILES = (
    *("path", "filepath", "filepaths", "imagepath", "file", "filename", "imagename", "image", "img"),
    *("imageid", "id", "idcode", "name"),
)
_SPLITS = ("split", "set", "subset", "dataset", "partition", "usage")
_MISSING = frozenset({"", "nan", "NaN", "NA", "N/A", "n/a", "#N/A", "NULL", "null"})
_UTF16_MARKS = ("\udcff\udcfe", "\udcfe\udcff")
_NUMBER = re.compile(r"[-+]?\d*[.,]?\d+([eE][-+]?\d+)?")


class NoLabelsError(ValueError):
    """The table is not one of images and their labels."""


class Row(NamedTuple):
    line: int
    cells: list[str]


class Table:
    """Either `file` is the column of file names, or `pixels` are the columns of one grey image.

    `label` is the column of labels, and `split` the one that says train, val or test, if there is one.
    """

    def __init__(self, folder: Folder, path: str) -> None:
        self.folder, self.path = folder, path
        self._delimiter, self._first_line, header = self._find_start()
        if (first := next(self._rows(), None)) is None:
            raise NoLabelsError(f"{path} has a header but no rows.")
        self._width = len(header or first.cells)
        cells = [cell.strip() for cell in self._padded(first).cells]
        header = header or [""] * self._width
        self._names = [_column_name(cell) for cell in header]
        self.split = self._named(_SPLITS)
        if self.split is not None and self._names[self.split] not in ("split", "partition"):
            first_rows = itertools.islice(self.rows(), _SEARCHED_LINES)
            # A column named "dataset" or "set" may mean something else.
            if not any(split_names.parsed(row.cells[self.split]) for row in first_rows):
                self.split = None
        filled = [column for column in range(self._width) if cells[column] and column != self.split]
        label = self._named(_LABELS)
        self.file: int | None = None
        self.pixels: list[int] = []
        self.has_header = any(header)
        if _is_pixel_row(cells) or (self._names.count("pixel") >= _FEWEST_PIXELS):
            label = label if self.has_header else 0
            self.pixels = self._pixel_columns(header, label)
        else:
            self.file = next((column for column in filled if is_image(cells[column])), self._named(_FILES))
            if label is None and len(others := [column for column in filled if column != self.file]) == 1:
                label = others[0]
        if label is None or (self.file is None and not self.pixels):
            raise NoLabelsError(
                f"{path} has the columns {listed(header if self.has_header else cells)}, but it is not clear "
                "which holds the labels. Give it a header, with that column named 'label'."
            )
        self.label = label

    def rows(self) -> Iterator[Row]:
        return map(self._padded, self._rows())

    def label_of(self, row: Row) -> str:
        """`3.0` is the label 3, as spreadsheets and pandas write it."""
        text = normalised(row.cells[self.label].strip())
        if text in _MISSING:
            raise self.refusal(row, f"the label is missing ({text!r}). Fill it in, or remove the row")
        if (
            _NUMBER.fullmatch(text)
            and "," not in text
            and float(text).is_integer()
            and abs(float(text)) < 1e15
        ):
            return str(int(float(text)))
        return text

    def split_of(self, row: Row) -> str:
        if self.split is None:
            return ""
        if (meaning := split_names.parsed(row.cells[self.split])) is None:
            raise self.refusal(row, f"{row.cells[self.split]!r} is not train, val or test")
        return "test" if meaning.split == "either" else meaning.split

    def refusal(self, row: Row, reason: str) -> ValueError:
        return ValueError(f"Cannot use line {row.line:,} of {self.path}: {reason}.")

    @property
    def stem(self) -> str:
        return self.path.rpartition(os.sep)[2].rpartition(".")[0]

    def _named(self, names: Sequence[str]) -> int | None:
        return next((self._names.index(name) for name in names if self._names.count(name) == 1), None)

    def _pixel_columns(self, header: Sequence[str], label: int | None) -> list[int]:
        """The columns whose names differ only in their numbers, as in `pixel7` or `3x12`."""
        columns = [column for column in range(self._width) if column not in (label, self.split)]
        if not self.has_header:
            return columns
        usual = self._names[columns[len(columns) // 2]]
        columns = [column for column in columns if self._names[column] == usual and header[column].strip()]
        # The numbers give the order, even where columns have been moved.
        return sorted(columns, key=lambda column: [*map(int, re.findall(r"\d{1,9}", header[column]))])

    def _find_start(self) -> tuple[str, int, list[str] | None]:
        """The delimiter, the number of the first line of data, and the header. Titles may come before it."""
        previous: list[str] = []
        for number, line in enumerate(itertools.islice(self._lines(), _SEARCHED_LINES), start=1):
            if line.startswith(_UTF16_MARKS):
                raise NoLabelsError(f"{self.path} is in UTF-16. Save it as UTF-8.")
            delimiter = max(";\t,|", key=line.count)
            cells = next(self._parsed([line], delimiter), Row(number, [])).cells
            names = set(map(_column_name, cells))
            has_file = any(is_image(cell.strip()) for cell in cells)
            has_source = not names.isdisjoint(_FILES) or len(cells) > _FEWEST_PIXELS
            if has_source and not has_file and not names.isdisjoint(_LABELS):
                return delimiter, number + 1, cells
            if has_file or _is_pixel_row(cells):
                return delimiter, number, previous if len(previous) == len(cells) else None
            previous = cells or previous
        raise NoLabelsError(
            f"{self.path} has neither file names nor pixels beside a column of labels. Save it as UTF-8, "
            "with a header such as 'file,label' or 'label,pixel1,pixel2,...'."
        )

    def _rows(self) -> Iterator[Row]:
        lines = itertools.islice(self._lines(), self._first_line - 1, None)
        return self._parsed(lines, self._delimiter, self._first_line - 1)

    def _parsed(self, lines: Iterable[str], delimiter: str, skipped: int = 0) -> Iterator[Row]:
        """The rows that are not blank, without their empty last cells."""
        reader = csv.reader(lines, delimiter=delimiter, skipinitialspace=True)
        try:
            for cells in reader:
                while cells and not cells[-1].strip():
                    cells.pop()
                if cells:
                    yield Row(skipped + reader.line_num, cells)
        except csv.Error as error:
            raise self.refusal(Row(skipped + reader.line_num, []), str(error)) from error

    def _padded(self, row: Row) -> Row:
        if len(row.cells) > self._width:
            raise self.refusal(row, f"it has {len(row.cells)} cells, but the table has {self._width} columns")
        row.cells.extend([""] * (self._width - len(row.cells)))
        return row

    def _lines(self) -> Iterator[str]:
        try:
            with io.TextIOWrapper(self.folder.open(self.path), "utf-8-sig", "surrogateescape") as text:
                for count, line in enumerate(iter(lambda: text.readline(MAX_LINE_CHARACTERS), "")):
                    if count == MAX_LINES or len(line) == MAX_LINE_CHARACTERS:
                        raise ValueError(
                            f"{self.path} is over the limit of {MAX_LINES:,} lines, or of "
                            f"{MAX_LINE_CHARACTERS:,} characters in a line."
                        )
                    yield line
        except (zipfile.BadZipFile, zlib.error, EOFError, RuntimeError) as error:
            raise ValueError(f"Cannot read {self.path}: {error}.") from error


def _column_name(cell: str) -> str:
    return "".join(split_names.words(cell))


def _is_pixel_row(cells: Sequence[str]) -> bool:
    numbers = sum(_NUMBER.fullmatch(cell.strip()) is not None for cell in cells)
    return numbers >= _FEWEST_PIXELS and not any(is_image(cell.strip()) for cell in cells)
