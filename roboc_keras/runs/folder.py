"""The run folder: who may write to it, and its small files."""

import json
import shutil
from pathlib import Path
from typing import Any

import filelock
import keras
import numpy as np
import tensorflow as tf

from roboc_keras import serving
from roboc_keras.files import acquired_lock, replacing, write_csv, write_json
from roboc_keras.runs.config import FORMAT_VERSION, read_resumable

_CONTENTS = ("checkpoints", "saved_model", "tensorboard", "history.csv", "model.keras", "config.json")
_PLACES = ("dataset", "data_dir")


class RunFolder:
    def __init__(self, path: Path):
        self.path = path
        self.checkpoints = path / "checkpoints"
        self._lock: filelock.BaseFileLock | None = None

    def unfinished(self, choices: dict[str, Any]) -> dict[str, Any] | None:
        """The config of the unfinished run here, if it has these choices, wherever its images lay."""
        try:
            stored = read_resumable(self.path)
        except ValueError, OSError:  # `claim` explains it.
            return None
        before, now = (
            {name: value for name, value in each.items() if name not in _PLACES}
            for each in (stored["choices"], json.loads(json.dumps(choices, default=str)))
        )
        return stored if before == now and not stored["finished"] else None

    def claim(self, config: dict[str, Any], overwrite: bool) -> dict[str, Any]:
        """Lock the folder for the run that `config` describes, and return the config to run under.

        That is the stored one if this is the same run, unfinished, even with `overwrite`: typing a
        command again after a crash must not cost its progress.
        """
        self._lock = acquired_lock(
            self.path / ".lock", f"Another process is training in {self.path}. Choose another --output_dir."
        )
        config = json.loads(json.dumps({"format_version": FORMAT_VERSION, "finished": False, **config}))
        if any((self.path / name).exists() for name in _CONTENTS):
            try:
                stored = self._resumable(config)
                self.write_config(stored)
                return stored
            except ValueError as objection:
                if not overwrite:
                    raise ValueError(
                        f"{objection} Choose another --output_dir, or add --overwrite."
                    ) from None
            self.clear()
        self.write_config(config)
        return config

    def release(self) -> None:
        if self._lock:
            self._lock.release()

    def clear(self) -> None:
        """Delete what a run writes, and nothing else."""
        for name in _CONTENTS:
            _remove(self.path / name)

    def write_config(self, config: dict[str, Any]) -> None:
        write_json(self.path / "config.json", config)

    def write_model(self, classifier: keras.Model) -> None:
        with replacing(self.path / "model.keras") as partial:
            classifier.save(partial)

    def write_history(self, history: list[dict[str, Any]]) -> None:
        write_csv(self.path / "history.csv", history)

    def write_tensorboard(self, row: dict[str, Any]) -> None:
        writer = tf.summary.create_file_writer(str(self.path / "tensorboard"))
        with writer.as_default(step=row["step"]):
            for name, value in row.items():
                if name != "step" and value is not None:
                    tf.summary.scalar(name, value)
        writer.close()

    def finish(self, classifier: keras.Model, images: np.ndarray, config: dict[str, Any]) -> None:
        """Can be repeated. Its last step marks the run as finished. The export is checked on `images`."""
        _remove(self.path / "saved_model")
        serving.export(classifier, self.path / "saved_model", images=images)
        self.write_config({**config, "finished": True})

    def _resumable(self, config: dict[str, Any]) -> dict[str, Any]:
        if not (self.path / "config.json").exists():
            raise ValueError(f"{self.path} holds files that a run would replace.")
        stored = read_resumable(self.path)
        if stored["data_fingerprint"] == config["data_fingerprint"]:  # The same images may have moved.
            for part in ("choices", "settings"):
                stored[part] |= {key: config[part][key] for key in _PLACES if key in config[part]}
        before, now = stored["settings"], config["settings"]
        changed = [name for name in now if before.get(name) != now[name]]
        if changed and stored["choices"] != config["choices"]:
            difference = ", ".join(
                f"{name} was {before.get(name)} and is now {now[name]}" for name in changed
            )
            state = "a finished" if stored["finished"] else "an unfinished"
            raise ValueError(f"{self.path} holds {state} run with other settings: {difference}.")
        if stored["finished"]:
            raise ValueError(f"{self.path} holds a finished run.")
        if stored["data_fingerprint"] != config["data_fingerprint"]:
            raise ValueError(f"The training images have changed since the run in {self.path} began.")
        return stored


def _remove(path: Path) -> None:
    if path.is_dir() and not path.is_symlink():
        shutil.rmtree(path)
    else:
        path.unlink(missing_ok=True)
