"""One training run from start to finish, or from wherever it was stopped."""

import json
import math
import threading
import time
import warnings
from collections.abc import Callable
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

import keras
import numpy as np

from roboc_keras import files
from roboc_keras.data import Dataset
from roboc_keras.data.names import listed
from roboc_keras.recipes.choice import attack_step
from roboc_keras.recipes.schedule import Schedule
from roboc_keras.recipes.settings import Settings
from roboc_keras.runs import checkpoints, hardware, interruption, naming, timing, validation
from roboc_keras.runs.checkpoints import Progress
from roboc_keras.runs.cluster import Cluster
from roboc_keras.runs.folder import RunFolder
from roboc_keras.runs.job import Job, Material
from roboc_keras.runs.splits import TrainingSet
from roboc_keras.training import AdversarialTrainer

CHECKPOINT_SECONDS = 60.0
MOST_ATTACK_STEPS = 16
_ENOUGH_VALIDATION_IMAGES = 18


class Observer:
    """Hears how a run is going. This one shows only warnings, as Python's own."""

    def begun(self, run: Run) -> None: ...

    def stepped(self, run: Run) -> None: ...

    def validated(self, run: Run) -> None: ...

    def warned(self, message: str) -> None:
        warnings.warn(message, stacklevel=1)


class Run:
    """Checks everything and loads the data when it is made; `train` does the slow work.

    Args:
        choices: fields of `recipes.Settings`, with at least `dataset`. The recipe supplies the rest, unless
            the folder holds an unfinished run with these choices, which keeps its stored settings.
        folder: where the run is kept. By default `runs/`, then a name made of the settings.
        strategy: one of `hardware.STRATEGIES`.
        precision: of training; by default the fastest that the hardware offers.
    """

    def __init__(
        self,
        choices: dict[str, Any],
        folder: str | Path | None = None,
        *,
        strategy: str = "auto",
        precision: str | None = None,
    ):
        choices = _plain(choices)
        self.cluster = Cluster(hardware.strategy(strategy))
        self.precision = precision or hardware.fastest_precision()
        self.ignored_classes: list[str] = []
        if not self._take_up_unfinished(choices, folder):
            self._start_anew(choices, folder)
        own_file = self.folder.path.resolve() / "model.keras"
        if (
            self.job.material.model is not None
            and Path(self.settings.model).expanduser().resolve() == own_file
        ):
            raise ValueError(
                f"The run would replace {self.settings.model}, its own start. Choose another folder."
            )
        self.progress = Progress(attack_steps=self.settings.steps)
        self._best: list[np.ndarray] = []

    def train(self, *, overwrite: bool = False, observer: Observer | None = None) -> keras.Model:
        """Train to the end and return the best classifier. Raises `KeyboardInterrupt` once it has saved."""
        self._observer = observer or Observer()
        try:
            self._open(overwrite)
            with interruption.deferred() as self._stop_requested:
                self._observer.begun(self)
                self._warn_of_small_data()
                if (
                    self.job.material.model is not None
                    and not self.progress.step
                    and not self.progress.history
                ):
                    self._validate()
                while self.progress.validated_step < self.schedule.total_steps:
                    self._train_until(self.schedule.next_validation(self.progress.validated_step))
                    self._validate()
            self.job.snapshot.set_weights(self._best)
            self.cluster.by_chief(self._finish)
        finally:
            self.folder.release()
        return self.job.snapshot

    @property
    def settings(self) -> Settings:
        return self.job.settings

    @property
    def dataset(self) -> Dataset:
        return self.job.material.dataset

    @property
    def images(self) -> TrainingSet:
        return self.job.images

    @property
    def trainer(self) -> AdversarialTrainer:
        return self.job.trainer

    @property
    def schedule(self) -> Schedule:
        return self.job.schedule

    @property
    def best_row(self) -> validation.Row:
        return next(row for row in self.progress.history if row["step"] == self.progress.best_step)

    def class_name(self, label: int) -> str:
        return self.dataset.class_names[label] if self.dataset.class_names else str(label)

    def _start_anew(self, choices: dict[str, Any], folder: str | Path | None) -> None:
        material = Material(choices)
        self.choices = choices | {"dataset": material.dataset.name}
        self.job = Job.chosen(self.choices, material, self.cluster.strategy, self.precision)
        self.folder = RunFolder(Path(folder) if folder else naming.default_folder(self.settings, choices))

    def _take_up_unfinished(self, choices: dict[str, Any], folder: str | Path | None) -> bool:
        """Equal choices on the same images are the same run, even if today's defaults are others."""

        def unfinished() -> list[tuple[str, dict[str, Any]]]:
            paths = [Path(folder)] if folder else naming.earlier_folders(choices)
            return [(str(path), config) for path in paths if (config := RunFolder(path).unfinished(choices))]

        for path, config in self._from_chief(unfinished):
            place = {"dataset": choices["dataset"], "data_dir": choices.get("data_dir")}
            material = Material(config["settings"] | place)
            if not self.cluster.any(material.images.fingerprint() != config["data_fingerprint"]):
                name = {"dataset": material.dataset.name}
                settings = files.typed(config["settings"] | place | name, Settings)
                self.choices, self.folder = choices | name, RunFolder(Path(path))
                self.job = Job(settings, material, self.cluster.strategy, self.precision)
                return True
        return False

    def _open(self, overwrite: bool) -> None:
        self._stop_requested, self._clock = threading.Event(), time.monotonic()
        fingerprint = self.images.fingerprint()
        wanted = {"choices": self.choices, "settings": asdict(self.settings), "data_fingerprint": fingerprint}
        if self.cluster.any(self._from_chief(lambda: fingerprint) != fingerprint):
            raise ValueError("The workers have different training images. Give each the same --dataset.")
        self.job.check_own_model()
        self._config = self._from_chief(lambda: self.folder.claim(wanted, overwrite))
        if self.settings.minutes and not self.settings.total_steps:
            settings = timing.fitted(self.job, self.cluster, self._clock, keep_width="width" in self.choices)
            self.job = Job(settings, self.job.material, self.cluster.strategy, self.precision)
            self.job.check_own_model()  # A mismatch with Keras is noted on each copy.
            self._config["settings"] = asdict(settings)
            self.cluster.by_chief(lambda: self.folder.write_config(self._config))
        if content := self.cluster.by_chief(
            lambda: checkpoints.newest_intact(self.folder.checkpoints, self.trainer, self._warn)
        ):
            self.progress, self._best = checkpoints.restore(
                content, self.trainer, self.schedule.steps_per_epoch
            )
            self._set_attack_steps(self.progress.attack_steps)
        else:
            self.job.start_new_head()
        self.cluster.by_chief(self._save)

    def _warn_of_small_data(self) -> None:
        if (count := len(self.images.validation)) < _ENOUGH_VALIDATION_IMAGES:
            self._warn(
                f"There are too few images for a useful model: its figures will rest on {count} for "
                "validation. Collect 200 images or more."
            )

    def _train_until(self, stop: int) -> None:
        settings, progress, schedule = self.settings, self.progress, self.schedule
        while progress.step < stop:
            epoch, first = divmod(progress.step, schedule.steps_per_epoch)
            last = min(first + stop - progress.step, schedule.steps_per_epoch)
            batches = self.images.batches(settings.batch_size, settings.seed, epoch, first, last)
            callback = keras.callbacks.LambdaCallback(on_train_batch_end=self._after_batch())
            self.trainer.fit(batches, shuffle=False, verbose=0, callbacks=[callback])

    def _after_batch(self) -> Callable[[int, dict[str, float]], None]:
        """The callback for one call of `fit`, whose logged loss is the mean since that call began."""
        progress, examples_after = self.progress, self.schedule.examples_after
        earlier_examples, earlier_loss = examples_after(progress.step), progress.epoch_loss

        def after_batch(_: int, logs: dict[str, float]) -> None:
            progress.step += 1
            if not math.isfinite(logs["loss"]):
                raise validation.TrainingFailed(
                    f"The loss became NaN or infinite at step {progress.step}. Lower --learning_rate."
                )
            progress.epoch_loss = earlier_loss + logs["loss"] * (
                examples_after(progress.step) - earlier_examples
            )
            self._observer.stepped(self)
            self._pause(due=time.monotonic() - self._clock > CHECKPOINT_SECONDS)

        return after_batch

    def _validate(self) -> None:
        progress, weights = self.progress, self.trainer.classifier.get_weights()
        self.job.snapshot.set_weights(weights)
        row = self._from_chief(self._measure)
        progress.history.append(row)
        progress.epoch_loss = 0.0
        if not self._best or validation.last_is_best(progress.history, self.job.validator.standard_error):
            progress.best_step, self._best = row["step"], weights
            self.cluster.by_chief(self._write_model)
        self._observer.validated(self)
        validation.require_several_classes(progress.history)
        if row["step"] and self.trainer.objective.needs_attack:
            self._answer_evasion()
        self.cluster.by_chief(lambda: self.folder.write_tensorboard(row))
        self._pause(due=True)

    def _measure(self) -> validation.Row:
        progress, trainer, schedule = self.progress, self.trainer, self.schedule
        examples = schedule.examples_after(progress.step) - schedule.examples_after(progress.validated_step)
        attack = trainer.cold_attack if trainer.store is None else trainer.attack
        return {
            "epoch": schedule.epoch_of(progress.step),
            "step": progress.step,
            "loss": progress.epoch_loss / examples if examples else None,
            **self.job.validator.measure(self.settings.ball, progress.step),
            "ramping": int(0 < progress.step < trainer.ramp_steps),
            "attack_steps": attack.steps if trainer.objective.needs_attack else 0,
            "seconds": round(progress.seconds + time.monotonic() - self._clock, 1),
        }

    def _answer_evasion(self) -> None:
        progress = self.progress
        if problem := validation.evasion(
            progress.history, self.settings.norm, self.job.validator.standard_error
        ):
            can_grow = self.settings.adaptive and progress.attack_steps < MOST_ATTACK_STEPS
            if can_grow and progress.step < self.schedule.total_steps:
                self._set_attack_steps(min(2 * progress.attack_steps, MOST_ATTACK_STEPS))
                problem += f" Training goes on with {progress.attack_steps} attack steps."
            self._warn(problem)

    def _set_attack_steps(self, steps: int) -> None:
        self.progress.attack_steps, attack = steps, self.trainer.attack
        if steps != attack.steps:
            self.trainer.attack = replace(
                attack, steps=steps, step_size=attack_step(steps) * attack.ball.epsilon
            )
            self.trainer.make_train_function(force=True)

    def _pause(self, due: bool) -> None:
        """Between two steps: save if it is due, and stop if any worker was asked to."""
        stopping = self._stop_requested.is_set()
        if self.cluster.any(due or stopping):
            self.cluster.by_chief(self._save)
            self._clock = self._clock if self.cluster.is_chief else time.monotonic()
            if self.cluster.any(stopping):
                raise KeyboardInterrupt

    def _save(self) -> None:
        now = time.monotonic()
        self.progress.seconds += now - self._clock
        self._clock = now
        checkpoints.save(self.folder.checkpoints, self.trainer, self.progress, self._best)
        if self.progress.history:
            self.folder.write_history(self.progress.history)

    def _write_model(self) -> None:
        self.job.record_provenance(self.best_row.get("temperature"))
        self.folder.write_model(self.job.snapshot)

    def _finish(self) -> None:
        ignored = self.job.ignored_classes(self.progress.step)
        self.ignored_classes = [self.class_name(label) for label in ignored]
        if ignored:
            self._warn(
                f"The model never predicts {listed(self.ignored_classes)}, even on its training images."
            )
        self._write_model()
        result = {
            "best": self.best_row,
            "ignored_classes": self.ignored_classes,
            "seconds": round(self.progress.seconds, 1),
            "precision": self.precision,
        }
        self.folder.finish(self.job.snapshot, self.images.validation.images[:8], self._config | result)

    def _from_chief(self, work: Callable[[], Any]) -> Any:
        return json.loads(self.cluster.by_chief(lambda: json.dumps(work()).encode()))

    def _warn(self, message: str) -> None:
        if self.cluster.is_chief:
            self._observer.warned(message)


def _plain(choices: dict[str, Any]) -> dict[str, Any]:
    """`choices` in types that JSON stores. None leaves a setting to the recipe."""
    if choices.get("dataset") is None:
        raise ValueError('Say what to train on, as in Run({"dataset": "fashion_mnist_sample"}).')
    plain = {}
    for name, value in choices.items():
        if isinstance(value, np.generic | np.ndarray):
            plain[name] = value.tolist()
        elif isinstance(value, Path) and name != "dataset":  # There a Path is never taken for a name.
            plain[name] = str(value)
        elif value is not None:
            plain[name] = value
    return plain
