"""The trained classifiers that come with the package."""

from pathlib import Path

import keras

import roboc_keras.layers  # noqa: F401  (registers the head with Keras)

FOLDER = Path(__file__).parent / "trained"


def pretrained(name: str) -> keras.Model:
    """The default recipe's classifier for `"fashion_mnist"` or `"mnist"`, robust at Linf 0.3.

    Its command, seed and report are stored beside it, in `FOLDER / name`.
    """
    shipped = sorted(path.parent.name for path in FOLDER.glob("*/model.keras"))
    if name not in shipped:
        raise ValueError(f"There is no pretrained model {name!r}. Choose from: {', '.join(shipped)}.")
    return keras.saving.load_model(FOLDER / name / "model.keras")
