"""Reading a run's `config.json`, of this format or an earlier one."""

import json
from dataclasses import asdict
from pathlib import Path
from typing import Any

from roboc_keras.recipes import Settings

FORMAT_VERSION = 2


def read_config(folder: str | Path) -> dict[str, Any]:
    """The `config.json` of a run folder: `format_version`, `finished`, `settings` and more."""
    path = Path(folder) / "config.json"
    try:
        config = json.loads(path.read_bytes())
        version, _ = int(config["format_version"]), config["settings"]["dataset"]
    except FileNotFoundError:
        raise ValueError(f"{folder} is not a run folder: it has no config.json.") from None
    except (LookupError, TypeError, ValueError):
        raise _damaged(folder) from None
    if version > FORMAT_VERSION:
        raise ValueError(f"{path} has format version {version}. Upgrade roboc_keras to open it.")
    return config


def read_resumable(folder: Path) -> dict[str, Any]:
    """The config in today's format, with all that a run needs to carry on."""
    config = read_config(folder)
    try:
        settings = config["settings"] | ({"split_version": 1} if config["format_version"] == 1 else {})
        return config | {
            "format_version": FORMAT_VERSION,
            "finished": bool(config["finished"]),
            "choices": dict(config["choices"]),
            "settings": json.loads(json.dumps(asdict(Settings.from_json(settings)))),
            "data_fingerprint": str(config["data_fingerprint"]),
        }
    except (LookupError, TypeError, ValueError):
        raise _damaged(folder) from None


def _damaged(folder: str | Path) -> ValueError:
    return ValueError(f"{Path(folder) / 'config.json'} is damaged, or does not describe a training run.")
