"""The trained classifiers that come with the package."""

from pathlib import Path

import keras

import roboc_keras.layers  # (registers the head with Keras)
import roboc_keras.provenance  # noqa: F401  (and the models that carry a record)

FOLDER = Path(__file__).parent / "trained"


def pretrained(name: str) -> keras.Model:
    """The classifier "fashion_mnist" or "mnist" (Linf 0.3), "cifar10" (8/255) or "cifar10_certified" (2/255).

    Its command, seed and report are stored beside it, in `FOLDER / name`.
    """
    shipped = sorted(path.parent.name for path in FOLDER.glob("*/model.keras"))
    if name not in shipped:
        raise ValueError(f"There is no pretrained model {name!r}. Choose from: {', '.join(shipped)}.")
    return keras.saving.load_model(FOLDER / name / "model.keras")
