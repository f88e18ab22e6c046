"""The results of an evaluation as text, and as a folder that keeps them."""

import dataclasses
from pathlib import Path
from typing import Any

import msgspec
import numpy as np

from roboc_keras import arrays
from roboc_keras.evaluation import page, table
from roboc_keras.evaluation.results import Results, Verdict
from roboc_keras.files import read_json, replacing, typed, write_json

FORMAT_VERSION = 2
_DERIVED = ("balanced_clean_accuracy", "balanced_robust_accuracy", "attacks")
"""Properties that `report.json` holds too, for the programs that read it."""


@dataclasses.dataclass(frozen=True, repr=False)
class Report(Results):
    """`Results` that print as a table, and can be saved and loaded."""

    def __repr__(self) -> str:
        return table.render(self)

    def to_dict(self) -> dict[str, Any]:
        """The content of `report.json`."""
        stored = [item.name for item in dataclasses.fields(self) if item.compare]
        content = {name: getattr(self, name) for name in (*_DERIVED, *stored)}
        verdicts = None if self.verdicts is None else self.verdicts.tolist()
        content = msgspec.to_builtins({"format_version": FORMAT_VERSION, **content, "verdicts": verdicts})
        return {name: list(value) if isinstance(value, tuple) else value for name, value in content.items()}

    def save(self, folder: str | Path) -> None:
        """Write `adversarial.npz`, `report.html` and, last, `report.json`, which marks a finished report."""
        folder = Path(folder).expanduser()
        folder.mkdir(parents=True, exist_ok=True)
        with replacing(folder / "adversarial.npz") as npz, replacing(folder / "report.html") as html:
            arrays.save_npz(npz, images=self.adversarial, labels=self.labels)
            html.write_text(page.render(self), encoding="utf-8", errors="replace")
            (folder / "report.json").unlink(missing_ok=True)
        write_json(folder / "report.json", self.to_dict())

    @classmethod
    def load(cls, folder: str | Path) -> "Report":
        """A saved report. It has no `samples`: only the saved page keeps their clean images."""
        folder = Path(folder).expanduser()

        def parse(content: dict[str, Any]) -> Report:
            if content.pop("format_version") == 1:
                stages = [{"kind": "attack", "proved": 0, **row} for row in content["attacks"]]
                content |= {"stages": stages, "verdicts": None}
            verdicts = None if content["verdicts"] is None else typed(content["verdicts"], list[Verdict])
            images, labels = arrays.load_npz(folder / "adversarial.npz", "images", "labels")
            if not len(images) == len(labels) == len(verdicts or labels) == content["examples"]:
                raise ValueError(f"its images and verdicts are not those of {content['examples']} examples.")
            stored = {name: value for name, value in content.items() if name not in _DERIVED}
            stored |= {
                "adversarial": images,
                "labels": labels,
                "verdicts": np.array(verdicts) if verdicts else None,
            }
            return typed(stored, cls)

        return read_json(folder / "report.json", FORMAT_VERSION, parse)
