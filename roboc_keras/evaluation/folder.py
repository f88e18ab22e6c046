"""The folder of one evaluation: one process at a time, and no report lost to another's settings."""

import dataclasses
import shutil
from pathlib import Path
from typing import Any, Self

from roboc_keras.evaluation.report import FILES, Report
from roboc_keras.files import acquired_lock, digest

# The digests say what was evaluated, wherever it is kept now, and a batch size changes only random draws.
_INCIDENTAL = ("model", "surrogate", "dataset", "batch_size")
_CHANGED = {
    "weights_digest": "the model has changed",
    "surrogate_digest": "the surrogate differs",
    "data_digest": "the images or labels differ",
    "compared_digest": "--compare differs",
    "radii": "--radii differs",
}


class ReportFolder:
    """A context manager that locks `path` for the evaluation that `settings` describe.

    Entering it raises if the folder holds anything else that finishing would replace, unless `overwrite`.

    Attributes:
        finished: The report of this very evaluation that the folder holds already. None with `overwrite`.
    """

    def __init__(self, path: Path, settings: dict[str, Any], overwrite: bool = False) -> None:
        self.path, self.settings, self._overwrite = path, settings, overwrite
        self._defining = {name: value for name, value in settings.items() if name not in _INCIDENTAL}
        self.checkpoints = path / f".unfinished-{digest(self._defining)[:12]}"

    def __enter__(self) -> Self:
        refusal = f"Another evaluation is writing to {self.path}. Choose another folder."
        self._lock = acquired_lock(self.path / ".report.lock", refusal)
        try:
            self.finished = None if self._overwrite else self._finished()
        except BaseException:
            self._lock.release()
            raise
        return self

    def __exit__(self, *_: object) -> None:
        self._lock.release()

    @property
    def unfinished(self) -> bool:
        return any(self.checkpoints.glob("*.npz"))

    def _finished(self) -> Report | None:
        try:
            if (self.path / "report.json").exists():
                return self._matching(Report.load(self.path))
            for name in FILES:
                if (self.path / name).exists() and not self.checkpoints.exists():
                    raise ValueError(f"{self.path} already holds {name}.")
        except (ValueError, FileNotFoundError) as objection:
            raise ValueError(f"{objection} Choose another --output_dir, or add --overwrite.") from None
        return None

    def finish(self, report: Report) -> bool:
        """Save `report`, unless the folder holds it already. Returns whether it was new."""
        if report == self.finished:
            return False
        self.checkpoints.mkdir(exist_ok=True)  # It marks the files of a save that is cut short as ours.
        dataclasses.replace(report, settings=self.settings).save(self.path)
        shutil.rmtree(self.checkpoints, ignore_errors=True)
        return True

    def _matching(self, report: Report) -> Report:
        differences = [
            _CHANGED.get(name) or f"{name} was {report.settings.get(name)} and is now {value}"
            for name, value in self._defining.items()
            if report.settings.get(name) != value
        ]
        if differences:
            detail = ": " + ", ".join(differences) if report.settings else ""
            raise ValueError(f"{self.path} holds the report of another evaluation{detail}.")
        if report.adversarial is None:
            raise ValueError(f"The report in {self.path} has lost its adversarial.npz.")
        if report.verdicts is None:
            raise ValueError(
                f"{self.path} holds a report of format 1. Today's evaluation chooses, checks and attacks the "
                "images differently, so its figures may be out of date."
            )
        return report
