"""Numbered SavedModel versions, which appear whole or not at all."""

import os
import tempfile
from pathlib import Path

import keras
import tensorflow as tf

from roboc_keras.heads import class_names
from roboc_keras.serving.signatures import signatures


def export(
    classifier: keras.Model, folder: str | Path, *, image_shape: tuple[int, int, int] | None = None
) -> Path:
    """Write `classifier` as the next numbered SavedModel version in `folder`, and return its path.

    `image_shape`, `(H, W, C)`, is needed only where the model's own input does not fix it.
    """
    if keras.backend.backend() != "tensorflow":
        raise ValueError(f"Export needs KERAS_BACKEND=tensorflow, but it is {keras.backend.backend()}.")
    shape = tuple(image_shape or _own_image_shape(classifier))
    if not classifier.built or len(shape) != 3:
        raise ValueError(
            "Export needs a built classifier whose input is `(batch, H, W, C)`. Call it on some images "
            "first, and pass `image_shape=(H, W, C)` if it has no `keras.Input`."
        )
    folder = Path(folder).expanduser()
    if (folder / "saved_model.pb").exists():
        raise ValueError(
            f"{folder} is a SavedModel itself. Give the folder that holds the numbered versions."
        )
    folder.mkdir(parents=True, exist_ok=True)

    functions = signatures(classifier, shape)
    root = tf.Module()
    # Keras's variables are wrappers. The graphs use the TensorFlow variables inside, so those are saved.
    root.weights = list({id(v): v for function in functions.values() for v in function.variables}.values())
    if names := class_names(classifier):
        root.class_names = tf.Variable(names, trainable=False)
    # A server loads any numbered folder at once, so the number is given last.
    with tempfile.TemporaryDirectory(prefix=".partial-", dir=folder) as staging:
        written = Path(staging) / "version"
        tf.saved_model.save(root, str(written), signatures=functions)
        _flush(written)
        return _publish(written, folder)


def _own_image_shape(classifier: keras.Model) -> tuple[int | None, ...]:
    shape = getattr(classifier, "input_shape", None) or (classifier.get_build_config() or {}).get(
        "input_shape"
    )
    return tuple(shape or ())[1:]


def _flush(folder: Path) -> None:
    for path in filter(Path.is_file, folder.rglob("*")):
        with path.open("rb+") as file:
            os.fsync(file.fileno())


def _publish(written: Path, folder: Path) -> Path:
    while True:
        taken = [int(path.name) for path in folder.iterdir() if path.name.isdecimal()]
        version = folder / str(max(taken, default=0) + 1)
        try:
            return written.rename(version)
        except OSError:
            if not version.exists():  # Otherwise another process took the number first.
                raise
