"""Checkpoints: one `.npz` file each, written atomically, holding all that a run needs to carry on.

Random numbers, the schedules and the order of the data are functions of the seed and the step, so the
step stands for all of them.
"""

import io
import json
from collections.abc import Callable
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

import numpy as np

from roboc_keras.files import replacing
from roboc_keras.training import AdversarialTrainer

_KEPT = 2


@dataclass
class Progress:
    attack_steps: int
    step: int = 0
    seconds: float = 0.0
    epoch_loss: float = 0.0
    """The sum of the losses of the examples seen since the last validation."""
    history: list[dict[str, Any]] = field(default_factory=list)
    best_step: int = 0
    """The step of the row of `history` whose weights are kept."""

    @property
    def validated_step(self) -> int:
        return self.history[-1]["step"] if self.history else 0


def save(folder: Path, trainer: AdversarialTrainer, progress: Progress, best: list[np.ndarray]) -> None:
    arrays: dict[str, Any] = {name: variable.numpy() for name, variable in _variables(trainer).items()}
    arrays |= {f"best/{number}": weight for number, weight in enumerate(best)}
    folder.mkdir(exist_ok=True)
    path = folder / f"step-{progress.step:09}.npz"
    with replacing(path) as partial:
        np.savez(partial, progress=json.dumps(asdict(progress)), **arrays)
    # Anything after `path` is a damaged file that this run has resumed from behind.
    kept = [older for older in _newest_first(folder) if older <= path][:_KEPT]
    for stale in {*_newest_first(folder), *folder.glob(".*.partial.npz")} - {*kept}:
        stale.unlink()


def newest_intact(folder: Path, trainer: AdversarialTrainer, warn: Callable[[str], None]) -> bytes | None:
    """The content of the newest checkpoint that reads whole, or None if the run has made no step."""
    paths = _newest_first(folder)
    for path in paths:
        content = path.read_bytes()
        try:
            arrays = _arrays(content)
        except Exception:  # A flipped bit in a zip file can raise almost anything.
            arrays = {}
        if _is_whole(arrays, trainer):
            return content
        warn(f"The checkpoint {path} is damaged, so the work since the one before it is done again.")
    if any(int(path.stem.removeprefix("step-")) for path in paths):
        raise ValueError(
            f"Every checkpoint in {folder} is damaged. Delete that folder to train from the start."
        )
    return None


def restore(
    content: bytes, trainer: AdversarialTrainer, steps_per_epoch: int
) -> tuple[Progress, list[np.ndarray]]:
    """Load a checkpoint into `trainer`, and return its progress and the best weights so far."""
    arrays = _arrays(content)
    for name, variable in _variables(trainer).items():
        variable.assign(arrays[name])
    progress = json.loads(arrays["progress"].item())
    if "best_epoch" in progress:  # Format 1 validated after every epoch, and so noted no steps.
        progress["best_step"] = progress.pop("best_epoch") * steps_per_epoch
        for row in progress["history"]:
            row["step"] = row["epoch"] * steps_per_epoch
    return Progress(**progress), [array for name, array in arrays.items() if name.startswith("best/")]


def _arrays(content: bytes) -> dict[str, np.ndarray]:
    with np.load(io.BytesIO(content)) as arrays:
        return dict(arrays)


def _is_whole(arrays: dict[str, np.ndarray], trainer: AdversarialTrainer) -> bool:
    """The file's checksums cover its arrays, but not its list of their names."""
    needed = {"progress", *_variables(trainer)}
    if "progress" in arrays and json.loads(arrays["progress"].item())["history"]:
        needed |= {f"best/{number}" for number in range(len(trainer.classifier.weights))}
    return needed <= arrays.keys()


def _variables(trainer: AdversarialTrainer) -> dict[str, Any]:
    groups = {"weights": trainer.classifier.weights, "optimizer": trainer.optimizer.variables}
    named = {
        f"{group}/{number}": item for group, items in groups.items() for number, item in enumerate(items)
    }
    return named if trainer.store is None else {**named, "perturbations": trainer.store.variable}


def _newest_first(folder: Path) -> list[Path]:
    return sorted(folder.glob("step-" + "[0-9]" * 9 + ".npz"), reverse=True)
