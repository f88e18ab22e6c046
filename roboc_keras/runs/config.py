"""Reading a run's `config.json`, of this format or an earlier one."""

import json
from dataclasses import asdict
from pathlib import Path
from typing import Any

from roboc_keras import files
from roboc_keras.recipes import Settings

FORMAT_VERSION = 2


def read_config(folder: str | Path) -> dict[str, Any]:
    """The `config.json` of a run folder: `format_version`, `finished`, `settings` and more."""
    try:
        return files.read_json(Path(folder) / "config.json", FORMAT_VERSION, _of_a_run)
    except FileNotFoundError:
        raise ValueError(f"{folder} is not a run folder: it has no config.json.") from None


def read_resumable(folder: Path) -> dict[str, Any]:
    """The config in today's format, with all that a run needs to carry on."""
    return files.read_json(folder / "config.json", FORMAT_VERSION, _migrated)


def _of_a_run(config: dict[str, Any]) -> dict[str, Any]:
    files.typed(config["settings"]["dataset"], str)
    return config


def _migrated(config: dict[str, Any]) -> dict[str, Any]:
    settings = config["settings"] | ({"split_version": 1} if config["format_version"] == 1 else {})
    return config | {
        "format_version": FORMAT_VERSION,
        "finished": files.typed(config["finished"], bool),
        "choices": files.typed(config["choices"], dict),
        "settings": json.loads(json.dumps(asdict(files.typed(settings, Settings)))),
        "data_fingerprint": files.typed(config["data_fingerprint"], str),
    }
