"""One training run from start to finish, or from wherever it was stopped."""

import json
import math
import threading
import time
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

import keras
import numpy as np

from roboc_keras import data, heads, inputs, recipes
from roboc_keras.recipes.assembly import own_model, suits_bounds
from roboc_keras.recipes.settings import Settings, attack_step
from roboc_keras.runs import checkpoints, hardware, interruption, validation
from roboc_keras.runs.checkpoints import Progress
from roboc_keras.runs.cluster import Cluster
from roboc_keras.runs.folder import RunFolder
from roboc_keras.runs.splits import TrainingSet

CHECKPOINT_SECONDS = 60.0
MOST_ATTACK_STEPS = 16


class Observer:
    """Hears how a run is going. This one stays silent."""

    def begun(self, run: "Run") -> None: ...

    def stepped(self, run: "Run") -> None: ...

    def validated(self, run: "Run") -> None: ...

    def warned(self, message: str) -> None: ...


class Run:
    """Checks everything and loads the data when it is made; `train` does the slow work.

    Args:
        choices: fields of `recipes.Settings`, with at least `dataset`. The recipe supplies the rest.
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
        self.cluster = Cluster(hardware.strategy(strategy))
        self.precision = precision or hardware.fastest_precision()
        model = own_model(choices.get("model"))
        self.dataset = _load_data(choices, model)
        self.choices = choices | {"dataset": self.dataset.name}
        bounded = model is not None and suits_bounds(model)
        self._assemble(recipes.resolve(self.choices, self.dataset.image_shape, bounded))
        self.folder = RunFolder(Path(folder) if folder else Path("runs", _name(self.settings, choices)))
        if (
            model is not None
            and Path(self.settings.model).resolve() == self.folder.path.resolve() / "model.keras"
        ):
            raise ValueError(
                f"The run would replace {self.settings.model}, its own start. Choose another folder."
            )

    def train(self, *, overwrite: bool = False, observer: Observer | None = None) -> keras.Model:
        """Train to the end and return the best classifier. Raises `KeyboardInterrupt` once it has saved."""
        self._observer = observer or Observer()
        try:
            self._open(overwrite)
            with interruption.deferred() as self._stop_requested:
                self._observer.begun(self)
                while len(self.progress.history) < self.settings.epochs:
                    self._train_epoch()
                    self._close_epoch()
            self._snapshot.set_weights(self._best)
            self.cluster.by_chief(self._finish)
        finally:
            self.folder.release()
        return self._snapshot

    @property
    def total_steps(self) -> int:
        return self.steps_per_epoch * self.settings.epochs

    @property
    def best_row(self) -> validation.Row:
        return self.progress.history[self.progress.best_epoch - 1]

    def _assemble(self, settings: Settings) -> None:
        self.settings = settings
        self.images = TrainingSet(self.dataset, settings.train_examples)
        self.steps_per_epoch = math.ceil(len(self.images) / settings.batch_size)
        # Validated, saved and exported in place of the distributed model, whose variables need every worker.
        self._snapshot = recipes.build_classifier(settings, self.dataset)
        inputs.checked(
            self.images[np.arange(1)], self.images.labels.max()[None], self._snapshot, allow_uint8=True
        )
        with self.cluster.strategy.scope():
            classifier = recipes.build_classifier(settings, self.dataset)
            self.trainer = recipes.build_trainer(settings, classifier, self.total_steps, self.precision)
            self.trainer.optimizer.build(self.trainer.trainable_weights)
        self.trainer.remember(self.images.shape)
        self.progress = Progress(attack_steps=settings.steps)
        self._best: list[np.ndarray] = []

    def _open(self, overwrite: bool) -> None:
        wanted = {
            "choices": self.choices,
            "settings": asdict(self.settings),
            "data_fingerprint": self.images.fingerprint(),
        }
        self._config = json.loads(
            self.cluster.by_chief(lambda: json.dumps(self.folder.claim(wanted, overwrite)).encode())
        )
        if self._config["settings"] != json.loads(json.dumps(wanted["settings"])):
            self._assemble(Settings(**self._config["settings"]))
        if self.cluster.any(self._config["data_fingerprint"] != self.images.fingerprint()):
            raise ValueError("The workers have different training images. Give each the same --dataset.")
        self._stop_requested, self._clock = threading.Event(), time.monotonic()
        if content := self.cluster.by_chief(lambda: checkpoints.newest_intact(self.folder.checkpoints)):
            self.progress, self._best = checkpoints.restore(content, self.trainer)
            self._set_attack_steps(self.progress.attack_steps)
        self.cluster.by_chief(self._save)

    def _train_epoch(self) -> None:
        settings, progress = self.settings, self.progress
        epoch = len(progress.history)
        first_step, earlier_loss = progress.step, progress.epoch_loss
        skipped = first_step - epoch * self.steps_per_epoch
        remaining = len(self.images) - skipped * settings.batch_size
        if remaining <= 0:
            return

        def after_batch(_: int, logs: dict[str, float]) -> None:
            progress.step += 1
            if not math.isfinite(logs["loss"]):
                raise validation.TrainingFailed(
                    f"The loss became NaN or infinite at step {progress.step}. Lower --learning_rate."
                )
            seen = min((progress.step - first_step) * settings.batch_size, remaining)
            progress.epoch_loss = earlier_loss + logs["loss"] * seen
            self._observer.stepped(self)
            self._pause(due=time.monotonic() - self._clock > CHECKPOINT_SECONDS)

        batches = self.images.batches(settings.batch_size, settings.seed, epoch, skipped)
        callback = keras.callbacks.LambdaCallback(on_train_batch_end=after_batch)
        self.trainer.fit(batches, shuffle=False, verbose=0, callbacks=[callback])

    def _close_epoch(self) -> None:
        progress, weights = self.progress, self.trainer.classifier.get_weights()
        self._snapshot.set_weights(weights)
        row = json.loads(self.cluster.by_chief(lambda: json.dumps(self._measure()).encode()))
        progress.history.append(row)
        progress.epoch_loss = 0.0
        if not self._best or validation.score(row) >= validation.score(self.best_row):
            progress.best_epoch, self._best = row["epoch"], weights
            self.cluster.by_chief(lambda: self.folder.write_model(self._snapshot))
        self._observer.validated(self)
        if self.trainer.objective.needs_attack and (problem := validation.evasion(progress.history)):
            if self.settings.adaptive and progress.attack_steps < MOST_ATTACK_STEPS:
                self._set_attack_steps(min(2 * progress.attack_steps, MOST_ATTACK_STEPS))
                problem += f" Training goes on with {progress.attack_steps} attack steps."
            self._observer.warned(problem)
        self.cluster.by_chief(lambda: self.folder.write_tensorboard(row))
        self._pause(due=True)

    def _measure(self) -> validation.Row:
        progress, trainer = self.progress, self.trainer
        accuracies = validation.measure(
            self._snapshot,
            self.images.validation,
            trainer.attack.ball,
            progress.step,
            trainer.objective.needs_bounds,
        )
        return {
            "epoch": len(progress.history) + 1,
            "loss": progress.epoch_loss / len(self.images),
            **accuracies,
            "ramping": int(progress.step < trainer.ramp_steps),
            "attack_steps": progress.attack_steps if trainer.objective.needs_attack else 0,
            "seconds": round(progress.seconds + time.monotonic() - self._clock, 1),
        }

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

    def _finish(self) -> None:
        result = {
            "best": self.best_row,
            "seconds": round(self.progress.seconds, 1),
            "precision": self.precision,
        }
        self.folder.finish(self._snapshot, self._config | result)


def _load_data(choices: dict[str, Any], model: keras.Model | None) -> data.Dataset:
    """The data, at the size and channels and with the class order of the user's model if there is one."""
    size, channels = choices.get("image_size"), None
    shape: Any = getattr(model, "input_shape", ())
    if len(shape) == 4:
        size, channels = size or (shape[1:3] if all(shape[1:3]) else None), shape[3]
    dataset = data.load(
        choices["dataset"],
        data_dir=choices.get("data_dir"),
        image_size=size,
        channels=channels,
        splits=("train", "validation"),
    )
    if model is not None and (names := heads.class_names(model)):
        return dataset.matched_to(names, len(names))
    return dataset


def _name(settings: Settings, choices: dict[str, Any]) -> str:
    """Such as `fashion_mnist_fast_linf0.3_alpha0.3`, followed by every other choice that the user made."""
    parts = [Path(settings.dataset).stem, settings.recipe, f"{settings.norm}{settings.epsilon:.4g}"]
    parts += [f"{name}{value:g}" for name, value in settings.weights.items()]
    for name, value in sorted(choices.items()):
        if name in ("method", "model"):
            parts.append(Path(value).stem)
        elif name not in ("dataset", "data_dir", "recipe", "norm", "epsilon", *settings.weights):
            parts.append(name + "x".join(f"{number:g}" for number in np.ravel(value)))
    return "_".join(parts)
