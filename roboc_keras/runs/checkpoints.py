"""Checkpoints: one `.npz` file each, written atomically, holding all that a run needs to carry on.

Random numbers, the schedules and the order of the data are functions of the seed and the step, so the
step stands for all of them.
"""

import io
import json
import zipfile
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
    """The sum of the losses of the examples seen so far in the unfinished epoch."""
    history: list[dict[str, Any]] = field(default_factory=list)
    best_epoch: int = 0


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


def newest_intact(folder: Path) -> bytes | None:
    """The content of the newest checkpoint whose checksums hold, or None if the run has made no step."""
    paths = _newest_first(folder)
    for path in paths:
        content = path.read_bytes()
        try:
            if zipfile.ZipFile(io.BytesIO(content)).testzip() is None:
                return content
        except (zipfile.BadZipFile, EOFError, ValueError):
            continue
    if any(int(path.stem.removeprefix("step-")) for path in paths):
        raise ValueError(
            f"Every checkpoint in {folder} is damaged. Delete that folder to train from the start."
        )
    return None


def restore(content: bytes, trainer: AdversarialTrainer) -> tuple[Progress, list[np.ndarray]]:
    """Load a checkpoint into `trainer`, and return its progress and the best weights so far."""
    with np.load(io.BytesIO(content)) as arrays:
        for name, variable in _variables(trainer).items():
            variable.assign(arrays[name])
        best = [arrays[name] for name in arrays if name.startswith("best/")]
        return Progress(**json.loads(arrays["progress"].item())), best


def _variables(trainer: AdversarialTrainer) -> dict[str, Any]:
    groups = {"weights": trainer.classifier.weights, "optimizer": trainer.optimizer.variables}
    named = {
        f"{group}/{number}": item for group, items in groups.items() for number, item in enumerate(items)
    }
    return named if trainer.store is None else {**named, "perturbations": trainer.store.variable}


def _newest_first(folder: Path) -> list[Path]:
    return sorted(folder.glob("step-" + "[0-9]" * 9 + ".npz"), reverse=True)
