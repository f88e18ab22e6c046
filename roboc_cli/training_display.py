"""What `train.py` shows while it works."""

import shlex
import sys
import time
from pathlib import Path
from typing import Any

from tqdm import tqdm

from roboc_keras.runs import Observer, Run, hardware

_SECONDS_TO_ESTIMATE = 2.0
_VALIDATION_ALLOWANCE = 1.2


class Display(Observer):
    def __init__(self) -> None:
        self._bar: tqdm | None = None
        self._first_step: tuple[int, float] | None = None

    def begun(self, run: Run) -> None:
        settings, progress = run.settings, run.progress
        print(
            f"Recipe: {settings.recipe} ({settings.method}, {settings.model}, alpha {settings.alpha:g}, "
            f"{settings.norm} {settings.epsilon:.4g}). "
            f"Device: {hardware.describe(run.cluster.strategy)}. Precision: {run.precision}."
        )
        print(
            f"Data: {settings.dataset}, {len(run.images):,} training and {len(run.images.validation):,} "
            f"validation images, {settings.epochs} epochs. Folder: {run.folder.path}"
        )
        if progress.step:
            epoch = min(len(progress.history) + 1, settings.epochs)
            print(f"Resuming in epoch {epoch} of {settings.epochs}, after step {progress.step:,}.")

    def stepped(self, run: Run) -> None:
        step, now = run.progress.step, time.monotonic()
        if self._bar is not None:
            self._bar.update(step - self._bar.n)
            return
        # The first step compiles, so the clock starts after it.
        first, since = self._first_step = self._first_step or (step, now)
        if now - since > _SECONDS_TO_ESTIMATE or step % run.steps_per_epoch == 0:
            seconds = _VALIDATION_ALLOWANCE * (run.total_steps - step) * (now - since) / max(step - first, 1)
            print(f"Estimated time: about {_duration(seconds)}.")
            self._bar = tqdm(
                total=run.total_steps,
                initial=step,
                leave=False,
                smoothing=0,
                mininterval=0.2 if sys.stdout.isatty() else 30,
                maxinterval=60,
                file=sys.stdout,
                bar_format="{percentage:3.0f}%|{bar}| {elapsed} gone, {remaining} left",
            )

    def validated(self, run: Run) -> None:
        row = run.progress.history[-1]
        ramp = "  (epsilon still rising)" if row["ramping"] and run.trainer.objective.robust_weight else ""
        tqdm.write(
            f"Epoch {row['epoch']}/{run.settings.epochs}: loss {row['loss']:.4f}, {_accuracies(row)}{ramp}"
        )

    def warned(self, message: str) -> None:
        tqdm.write(f"Warning: {message}")

    def close(self) -> None:
        if self._bar is not None:
            self._bar.close()

    def summarise(self, run: Run) -> None:
        folder, row = run.folder.path, run.best_row
        print(
            f"\nFinished in {_duration(run.progress.seconds)}. Kept epoch {row['epoch']}: {_accuracies(row)}."
        )
        if run.trainer.objective.robust_weight == 0:
            print("Trained on clean images alone, this model is not robust, whatever a weak attack shows.")
        else:
            print("That robust figure is from a quick attack. The full evaluation gives a lower, truer one.")
        print(f"Model: {folder / 'model.keras'}\nFor TF Serving: {folder / 'saved_model' / '1'}")
        script = Path(sys.argv[0])
        command = f"python {script.with_name('evaluate.py')}" if script.suffix == ".py" else "roboc-evaluate"
        print(f"Next: {command} --model={folder if sys.platform == 'win32' else shlex.quote(str(folder))}")


def _accuracies(row: dict[str, Any]) -> str:
    shown = {name: row[f"val_{name}_accuracy"] for name in ("clean", "robust", "certified")}
    return "validation " + ", ".join(
        f"{name} {value:.1%}" for name, value in shown.items() if value is not None
    )


def _duration(seconds: float) -> str:
    if seconds < 120:
        return f"{max(seconds, 1):.0f} s"
    return f"{seconds / 60:.0f} min" if seconds < 7200 else f"{seconds / 3600:.1f} h"
