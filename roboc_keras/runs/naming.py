"""The folder of a run for which the user names none."""

from pathlib import Path
from typing import Any

import numpy as np

from roboc_keras.recipes import Settings
from roboc_keras.recipes.choice import recipe_name

ROOT = Path("runs")


def default_folder(settings: Settings, choices: dict[str, Any]) -> Path:
    """Such as `runs/fashion_mnist_fast_linf0.3_alpha0.3`, and then the user's other choices."""
    parts = [Path(settings.dataset).stem, settings.recipe, f"{settings.norm}{settings.epsilon:.4g}"]
    parts += [f"{name}{value:g}" for name, value in settings.weights.items()]
    for name, value in sorted(choices.items()):
        if name in ("method", "model"):
            parts.append(Path(value).stem)
        elif name not in ("dataset", "data_dir", "recipe", "norm", "epsilon", *settings.weights):
            text = value if isinstance(value, str) else "x".join(f"{number:g}" for number in np.ravel(value))
            parts.append(name + text)
    return ROOT / "_".join(parts)


def earlier_folders(choices: dict[str, Any]) -> list[Path]:
    """Where a run with these choices may lie. Its name holds defaults, which can differ between releases."""
    given = Path(choices["dataset"]).expanduser()  # A link may go by its own name or by its target's.
    prefixes = tuple(f"{path.stem}_{recipe_name(choices)}_" for path in (given, given.resolve()))
    return sorted(path for path in ROOT.glob("*") if path.name.startswith(prefixes))
