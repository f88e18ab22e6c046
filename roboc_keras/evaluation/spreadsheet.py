"""`examples.csv`, and text that a spreadsheet will not take for a formula."""

import math
import re
from pathlib import Path
from typing import Any

import numpy as np

from roboc_keras.evaluation.results import Results
from roboc_keras.files import write_csv

_FORMULA = re.compile(r"['\t\r\n]|\s*[-=+@＝＋－＠]")
_BYTE_ORDER_MARK = "\ufeff"


def as_text(text: str) -> str:
    """`text`, behind an apostrophe if it could start a formula or has one already. So that can be undone."""
    # A file name that is not UTF-8 holds lone surrogates.
    text = text.encode(errors="backslashreplace").decode()
    return f"'{text}" if _FORMULA.match(text) else text


def write_examples(report: Results, path: Path) -> None:
    """A cell is empty where the report does not know its value."""
    stages = np.array([*(stage.name for stage in report.stages), ""], object)

    def names(classes: np.ndarray | None) -> list[str] | None:
        return None if classes is None else report.names_of(classes)

    texts: dict[str, Any] = {
        "file": report.files,
        "label": names(report.labels),
        "prediction": names(report.predictions),
        "verdict": report.verdicts,
        "stage": None if report.decided_by is None else stages[report.decided_by],
        "adversarial_prediction": names(report.adversarial_predictions),
    }
    blank = [""] * report.examples
    columns = {name: blank if cells is None else list(map(as_text, cells)) for name, cells in texts.items()}
    # Without the mark, Excel reads the file in the system's code page.
    mark = "" if all(cell.isascii() for cells in columns.values() for cell in cells) else _BYTE_ORDER_MARK
    if report.broken_radii is not None:
        for name, radii in (("proved_radius", report.proved_radii), ("broken_radius", report.broken_radii)):
            columns[name] = (
                blank if radii is None else [repr(r) if r < math.inf else "" for r in radii.tolist()]
            )
    rows = zip(range(report.examples), *columns.values(), strict=True)
    write_csv(path, [dict(zip((f"{mark}index", *columns), row, strict=True)) for row in rows])
