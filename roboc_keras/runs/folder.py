"""The run folder: who may write to it, and its small files."""

import json
import shutil
from pathlib import Path
from typing import Any

import filelock
import keras
import tensorflow as tf

from roboc_keras import serving
from roboc_keras.files import acquired_lock, replacing, write_csv, write_json

FORMAT_VERSION = 1
_CONTENTS = ("checkpoints", "saved_model", "tensorboard", "history.csv", "model.keras", "config.json")


def read_config(folder: str | Path) -> dict[str, Any]:
    """The `config.json` of a run folder: `format_version`, `finished`, `settings` and more."""
    path = Path(folder) / "config.json"
    try:
        config = json.loads(path.read_bytes())
        version, _ = int(config["format_version"]), config["settings"]["dataset"]
    except FileNotFoundError:
        raise ValueError(f"{folder} is not a run folder: it has no config.json.") from None
    except (LookupError, TypeError, ValueError):
        raise ValueError(f"{path} is damaged, or does not describe a training run.") from None
    if version > FORMAT_VERSION:
        raise ValueError(f"{path} has format version {version}. Upgrade roboc_keras to open it.")
    return config


class RunFolder:
    def __init__(self, path: Path):
        self.path = path
        self.checkpoints = path / "checkpoints"
        self._lock: filelock.BaseFileLock | None = None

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
                return self._resumable(config)
            except ValueError as objection:
                if not overwrite:
                    raise ValueError(
                        f"{objection} Choose another --output_dir, or add --overwrite."
                    ) from None
            self.clear()
        write_json(self.path / "config.json", config)
        return config

    def release(self) -> None:
        if self._lock:
            self._lock.release()

    def clear(self) -> None:
        """Delete what a run writes, and nothing else."""
        for name in _CONTENTS:
            _remove(self.path / name)

    def write_model(self, classifier: keras.Model) -> None:
        with replacing(self.path / "model.keras") as partial:
            classifier.save(partial)

    def write_history(self, history: list[dict[str, Any]]) -> None:
        write_csv(self.path / "history.csv", history)

    def write_tensorboard(self, row: dict[str, Any]) -> None:
        writer = tf.summary.create_file_writer(str(self.path / "tensorboard"))
        with writer.as_default(step=row["epoch"]):
            for name, value in row.items():
                if name != "epoch" and value is not None:
                    tf.summary.scalar(name, value)
        writer.close()

    def finish(self, classifier: keras.Model, config: dict[str, Any]) -> None:
        """Each step can be repeated, and the last one marks the run as finished."""
        self.write_model(classifier)
        _remove(self.path / "saved_model")
        serving.export(classifier, self.path / "saved_model")
        write_json(self.path / "config.json", {**config, "finished": True})

    def _resumable(self, config: dict[str, Any]) -> dict[str, Any]:
        if not (self.path / "config.json").exists():
            raise ValueError(f"{self.path} holds files that a run would replace.")
        stored = read_config(self.path)
        if stored["data_fingerprint"] == config["data_fingerprint"]:  # The same images may have moved.
            for part in ("choices", "settings"):
                stored[part] |= {
                    key: config[part][key] for key in ("dataset", "data_dir") if key in config[part]
                }
        before, now = stored["settings"], config["settings"]
        changed = [name for name in now if before.get(name) != now[name]]
        # Equal choices are the same run even if a later release fills in other defaults.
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
