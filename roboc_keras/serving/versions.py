"""Numbered SavedModel versions, which appear whole or not at all."""

import tempfile
from pathlib import Path
from typing import Any

import keras
import tensorflow as tf

from roboc_keras import adapters, files, forward, inputs, provenance
from roboc_keras.adapters.layouts import image_shape_of
from roboc_keras.forward import agreement
from roboc_keras.heads import class_names
from roboc_keras.internals.tensorflow import SavedModel
from roboc_keras.network import graph
from roboc_keras.serving.signatures import signatures


def export(
    classifier: keras.Model,
    folder: str | Path,
    *,
    image_shape: tuple[int, int, int] | None = None,
    images: Any = None,
    labels: Any = None,
) -> Path:
    """Write `classifier` as the next numbered SavedModel version in `folder`, and return its path.

    The result is first checked against Keras, on `images` (in [0, 1], or uint8) or else on generated ones.
    Given `images`, and best with their `labels`, a model that expects another input range is refused.
    `image_shape`, `(H, W, C)`, is needed only where neither the model's input nor `images` fix it.
    """
    if keras.backend.backend() != "tensorflow":
        raise ValueError(f"Export needs KERAS_BACKEND=tensorflow, but it is {keras.backend.backend()}.")
    adapters.require_keras(classifier, "Export")
    if images is not None:
        images = inputs.checked_images(images, allow_uint8=True)
    elif labels is not None:
        raise ValueError("`labels` were given without their `images`.")
    shape = image_shape_of(classifier) if image_shape is None else tuple(image_shape)
    if images is not None and image_shape is None and None not in (shape or ()):
        shape = images.shape[1:]
    if not classifier.built or shape is None:
        raise ValueError(
            "Export needs a built classifier that takes images. Call it on some images first, and pass "
            "`image_shape=(H, W, C)` if its input does not tell their shape."
        )
    if len(shape) != 3:
        raise ValueError(f"Export serves images of shape (H, W, C), but these have the shape {tuple(shape)}.")
    folder = Path(folder).expanduser()
    if (folder / "saved_model.pb").exists():
        raise ValueError(
            f"{folder} is a SavedModel itself. Give the folder that holds the numbered versions."
        )
    classifier = adapters.adapt(classifier, shape)
    if images is not None:
        adapters.require_input_range(classifier, images, labels)
    functions = _checked_signatures(
        classifier, tuple(shape), agreement.generated_images(shape) if images is None else images
    )

    root = tf.Module()
    # Keras's variables are wrappers. The graphs use the TensorFlow variables inside, so those are saved.
    root.weights = list({id(v): v for function in functions.values() for v in function.variables}.values())
    if names := class_names(classifier):
        root.class_names = tf.Variable(names, trainable=False)
    if record := provenance.of(classifier):
        root.provenance = tf.Variable(record.to_json(), trainable=False)
    folder.mkdir(parents=True, exist_ok=True)
    # A server loads a numbered folder as soon as it appears, so the folder gets its number when it is whole.
    with tempfile.TemporaryDirectory(prefix=".partial-", dir=folder) as staging:
        written = Path(staging) / "version"
        tf.saved_model.save(root, str(written), signatures=functions)
        if "serving_certified" in functions:
            _declare_epsilon_per_image(written / "saved_model.pb")
        for path in filter(Path.is_file, written.rglob("*")):
            files.flush(path)
        return _publish(written, folder)


def _checked_signatures(classifier: keras.Model, shape: tuple[Any, ...], images: Any) -> dict[str, Any]:
    """Signatures that give Keras's answer on `images`, if need be by calling the model itself."""
    forward.agrees(classifier, images)
    functions = signatures(classifier, shape)
    serve, probe = functions["serving_default"], agreement.probe_of(classifier, images)
    if graph.is_whole(classifier) or agreement.reproduces(lambda x: serve(x)["logits"], classifier, probe):
        return functions
    graph.keep_whole(classifier)
    return signatures(classifier, shape)


def _declare_epsilon_per_image(file: Path) -> None:
    """Tell clients to send one ε per image: a server that batches requests joins them along the first axis.

    The graph still takes a scalar, which a function with this shape in its own signature would not.
    """
    saved = SavedModel.FromString(file.read_bytes())
    declared = saved.meta_graphs[0].signature_def["serving_certified"].inputs["epsilon"].tensor_shape
    declared.CopyFrom(tf.TensorShape([None]).as_proto())
    file.write_bytes(saved.SerializeToString())


def _publish(written: Path, folder: Path) -> Path:
    while True:
        taken = [int(path.name) for path in folder.iterdir() if path.name.isdecimal()]
        version = folder / str(max(taken, default=0) + 1)
        try:
            return written.rename(version)
        except OSError:
            if not version.exists():  # Otherwise another process took the number first.
                raise
