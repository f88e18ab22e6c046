"""What `train.py` shows while it works."""

import math
import shlex
import sys
import time
from pathlib import Path
from typing import Any

from tqdm import tqdm

from roboc_keras.data.names import listed
from roboc_keras.recipes import Settings
from roboc_keras.runs import Observer, Run, hardware

_SECONDS_TO_ESTIMATE = 2.0
_SECONDS_BETWEEN_LOGGED_BARS = 30.0
_VALIDATION_ALLOWANCE = 1.15
_BAR = "{percentage:3.0f}%|{bar}| {elapsed} gone, {remaining} left"


class Display(Observer):
    """On a terminal the progress bar is redrawn in place. In a log it is a line now and then."""

    def __init__(self) -> None:
        self._bar: tqdm | None = None
        self._first_step: tuple[int, float] | None = None
        self._logged = -math.inf

    def begun(self, run: Run) -> None:
        settings, progress, total = run.settings, run.progress, run.schedule.total_steps
        weights = "".join(f"{name} {value:g}, " for name, value in settings.weights.items())
        print(
            f"Recipe: {settings.recipe} ({settings.method}, {settings.model}, {weights}"
            f"{settings.norm} {settings.epsilon:.4g}). "
            f"Device: {hardware.describe(run.cluster.strategy)}. Precision: {run.precision}."
        )
        print(run.job.material.description)
        print(
            f"Training on {len(run.images):,} images and validating on {len(run.images.validation):,}, for "
            f"{settings.epochs} epochs ({total:,} steps of {settings.batch_size}). "
            f"Augmentation: {_augmentation(settings)}. Folder: {run.folder.path}"
        )
        if run.trainer.objective.robust_weight and run.trainer.ramp_steps > total:
            self.warned(
                f"Epsilon needs {run.trainer.ramp_steps} steps to reach its full size, and this run has "
                f"{total}. Raise --epochs or --minutes for a robust model."
            )
        if progress.step:
            epoch = run.schedule.epoch_of(min(progress.step + 1, total))
            print(f"Resuming in epoch {epoch} of {settings.epochs}, after step {progress.step:,}.")

    def stepped(self, run: Run) -> None:
        step, total, now = run.progress.step, run.schedule.total_steps, time.monotonic()
        # The first step compiles, so the clock starts after it.
        first, since = self._first_step = self._first_step or (step, now)
        if self._bar is None:
            if now - since < _SECONDS_TO_ESTIMATE and step % run.schedule.steps_per_epoch:
                return
            seconds = _VALIDATION_ALLOWANCE * (total - step) * (now - since) / max(step - first, 1)
            print(f"Estimated time: about {_duration(seconds)}.")
            self._bar = tqdm(
                total=total,
                initial=step,
                leave=False,
                smoothing=0,
                file=sys.stdout,
                bar_format=_BAR,
                disable=None,
            )
        if not self._bar.disable:
            self._bar.update(step - self._bar.n)
        elif now - self._logged > _SECONDS_BETWEEN_LOGGED_BARS:
            self._logged = now
            print(tqdm.format_meter(step, total, now - since, ncols=70, bar_format=_BAR, initial=first))

    def validated(self, run: Run) -> None:
        row = run.progress.history[-1]
        ramp = "  (epsilon still rising)" if row["ramping"] and run.trainer.objective.robust_weight else ""
        if row["epoch"]:
            stage = f"Epoch {row['epoch']}/{run.settings.epochs}: loss {row['loss']:.4f},"
        else:
            stage = "Your model as it is:"
        tqdm.write(f"{stage} {_accuracies(run, row)}{ramp}")

    def warned(self, message: str) -> None:
        tqdm.write(f"Warning: {message}")

    def close(self) -> None:
        if self._bar is not None:
            self._bar.close()

    def summarise(self, run: Run) -> None:
        folder, row = run.folder.path, run.best_row
        ending = f"Failed to learn {listed(run.ignored_classes)}" if run.ignored_classes else "Finished"
        kept = f"epoch {row['epoch']}" if row["epoch"] else "your model as it was, since no epoch did better"
        print(f"\n{ending} in {_duration(run.progress.seconds)}. Kept {kept}: {_accuracies(run, row)}.")
        print("Accuracies are means over the classes.", end=" ")
        if run.trainer.objective.robust_weight == 0:
            print("Trained on clean images alone, this model is not robust, whatever a weak attack shows.")
        else:
            print("That robust figure is from a quick attack. The full evaluation gives a lower, truer one.")
        print(f"Model: {folder / 'model.keras'}\nFor TF Serving: {folder / 'saved_model' / '1'}")
        if not run.dataset.can_be_tested:
            print("The data has no test images. To evaluate the model, give evaluate.py some with --dataset.")
            return
        script = Path(sys.argv[0])
        command = f"python {script.with_name('evaluate.py')}" if script.suffix == ".py" else "roboc-evaluate"
        print(f"Next: {command} --model={folder if sys.platform == 'win32' else shlex.quote(str(folder))}")


def _accuracies(run: Run, row: dict[str, Any]) -> str:
    shown = {name: row[f"val_{name}_accuracy"] for name in ("clean", "robust", "certified")}
    text = ", ".join(f"{name} {value:.1%}" for name, value in shown.items() if value is not None)
    if "weakest_class" in row:  # The rows of a run of format 1 have none.
        text += (
            f"; weakest class {run.class_name(row['weakest_class'])!r} {row['weakest_class_accuracy']:.0%}"
        )
    return f"validation {text}"


def _augmentation(settings: Settings) -> str:
    moves = [f"shifts of up to {settings.shift} px"] * bool(settings.shift) + ["mirroring"] * settings.mirror
    return " and ".join(moves) if settings.augment and moves else "none"


def _duration(seconds: float) -> str:
    if seconds < 120:
        return f"{max(seconds, 1):.0f} s"
    return f"{seconds / 60:.0f} min" if seconds < 7200 else f"{seconds / 3600:.1f} h"
