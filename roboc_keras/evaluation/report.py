"""The results of an evaluation as text, and as a folder that keeps them."""

import dataclasses
import math
from pathlib import Path
from typing import Annotated, Any

import msgspec
import numpy as np

from roboc_keras import arrays
from roboc_keras.evaluation import comparison, page, spreadsheet, table
from roboc_keras.evaluation.results import Results, Verdict
from roboc_keras.files import read_json, replacing, typed, write_json

FORMAT_VERSION = 3
FILES = ("adversarial.npz", "examples.csv", "report.html", "report.json")
_DERIVED = ("exact", "balanced_clean_accuracy", "balanced_robust_accuracy", "attacks")
"""Properties that `report.json` holds too, for the programs that read it."""
_Index = Annotated[int, msgspec.Meta(ge=-1)]
_Radius = Annotated[float, msgspec.Meta(ge=0)]
_PER_EXAMPLE: dict[str, Any] = {
    "files": list[Any],  # msgspec would refuse a name that is not UTF-8.
    "labels": list[_Index],
    "predictions": list[_Index],
    "adversarial_predictions": list[_Index],
    "verdicts": list[Verdict],
    "decided_by": list[_Index],
    "proved_radii": list[_Radius],
    "broken_radii": list[_Radius | None],  # JSON has no infinity.
}
"""The arrays that `report.json` holds. Format 2 had only the verdicts, and format 1 none."""


@dataclasses.dataclass(frozen=True, repr=False)
class Report(Results):
    """`Results` that print as a table, and can be saved, loaded and compared."""

    def __repr__(self) -> str:
        return table.render(self)

    def compared_with(self, other: Results, name: str = "the other model") -> Report:
        """This report with a `comparison` to that of another model, on the same examples in order."""
        return dataclasses.replace(self, comparison=comparison.compare(self, other, name))

    def to_dict(self) -> dict[str, Any]:
        """The content of `report.json`."""
        stored = [item.name for item in dataclasses.fields(self) if item.compare]
        content = msgspec.to_builtins({name: getattr(self, name) for name in (*_DERIVED, *stored)})
        return {
            "format_version": FORMAT_VERSION,
            **{name: list(value) if isinstance(value, tuple) else value for name, value in content.items()},
            **{name: _as_list(getattr(self, name)) for name in _PER_EXAMPLE},
        }

    def save(self, folder: str | Path) -> None:
        """Write the `FILES`. The last is `report.json`, which marks a finished report."""
        folder = Path(folder).expanduser()
        folder.mkdir(parents=True, exist_ok=True)
        npz = folder / "adversarial.npz"
        with replacing(folder / "report.html") as html:
            html.write_text(page.render(self), encoding="utf-8", errors="replace")
            if self.adversarial is None or self.labels is None:
                (folder / "report.json").unlink(missing_ok=True)
                npz.unlink(missing_ok=True)
            else:
                with replacing(npz) as partial:
                    arrays.save_npz(partial, images=self.adversarial, labels=self.labels)
                    (folder / "report.json").unlink(missing_ok=True)
        spreadsheet.write_examples(self, folder / "examples.csv")
        write_json(folder / "report.json", self.to_dict())

    @classmethod
    def load(cls, folder: str | Path) -> Report:
        """A saved report. It has no `samples`: only the saved page keeps their clean images."""
        folder = Path(folder).expanduser()

        def parse(content: dict[str, Any]) -> Report:
            if content.pop("format_version") == 1:
                content["stages"] = [{"kind": "attack", "proved": 0, **row} for row in content["attacks"]]
            found = {name: _as_array(content.pop(name, None), kind) for name, kind in _PER_EXAMPLE.items()}
            if (npz := folder / "adversarial.npz").exists():
                found["adversarial"], found["labels"] = arrays.load_npz(npz, "images", "labels")
            stored = {name: value for name, value in content.items() if name not in _DERIVED}
            report = typed(stored | found, cls)
            if any(rows is not None and len(rows) != report.examples for rows in found.values()):
                raise ValueError(f"its images and verdicts are not those of {report.examples} examples.")
            _require_known_indices(report)
            return report

        return read_json(folder / "report.json", FORMAT_VERSION, parse)


def _as_list(values: np.ndarray | None) -> list[Any] | None:
    return None if values is None else [None if value == math.inf else value for value in values.tolist()]


def _as_array(content: Any, kind: Any) -> np.ndarray | None:
    if content is None:
        return None
    return np.array([math.inf if value is None else value for value in typed(content, kind)])


def _require_known_indices(report: Report) -> None:
    for name, listed in (
        ("predictions", report.class_names),
        ("adversarial_predictions", report.class_names),
        ("decided_by", report.stages),
    ):
        if (indices := getattr(report, name)) is not None and indices.max() >= len(listed or ()):
            raise ValueError(f"`{name}` holds {indices.max()}, which stands for nothing.")
