"""The one place where users' images and labels are checked."""

from typing import Any

import keras
import numpy as np
import tensorflow as tf

from roboc_keras.state import restored

MAX_DATASET_BYTES = 4 * 2**30
"""A `tf.data.Dataset` is read into memory, up to this size."""


def checked(
    images: Any, labels: Any = None, classifier: keras.Model | None = None, *, allow_uint8: bool = False
) -> tuple[np.ndarray, np.ndarray]:
    """Return `images` as an array, not copied, and `labels` as int64 `(N,)`, or raise `ValueError`.

    `images` are `(N, ...)` in [0, 1], of any rank; with `allow_uint8`, bytes pass unscaled as well.
    `labels` are whole numbers, `(N,)` or `(N, 1)`, or one-hot rows. With a `classifier`, both must fit it.
    A `tf.data.Dataset` of `(images, labels)` may take the place of both arrays.
    """
    if isinstance(images, tf.data.Dataset):
        if labels is not None:
            raise ValueError("A tf.data.Dataset holds its own labels. Leave out `labels`.")
        images, labels = read_dataset(images)
    images, labels = checked_images(images, allow_uint8=allow_uint8), checked_labels(labels)
    if len(labels) != len(images):
        raise ValueError(f"There are {len(images)} images but {len(labels)} labels. Give one label each.")
    if classifier is not None:
        require_classes(classifier, images.shape[1:], labels)
    return images, labels


def read_dataset(dataset: tf.data.Dataset) -> tuple[np.ndarray, np.ndarray]:
    """The images and labels of `dataset`, batched or not. It is read once, since it may reshuffle."""
    spec = dataset.element_spec
    keys = ("image", "label") if isinstance(spec, dict) else (0, 1)
    is_pair = set(keys) <= set(spec) if isinstance(spec, dict) else isinstance(spec, tuple) and len(spec) == 2
    if not is_pair or not all(isinstance(spec[key], tf.TensorSpec) for key in keys):
        raise ValueError(f"The dataset must yield (images, labels), but yields {spec}.")
    if dataset.cardinality() == tf.data.INFINITE_CARDINALITY:
        raise ValueError("The dataset repeats for ever. Remove its `repeat()`, or end it with `take(n)`.")
    images, labels, size = [], [], 0
    for element in dataset.as_numpy_iterator():
        images.append(np.asarray(element[keys[0]]))
        labels.append(np.asarray(element[keys[1]]))
        if (size := size + images[-1].nbytes) > MAX_DATASET_BYTES:
            raise ValueError(
                f"The dataset is over the limit of {MAX_DATASET_BYTES >> 30} GiB. Shorten it with `take(n)`, "
                "or pass arrays, which may be memory-mapped."
            )
    if not images:
        raise ValueError("The dataset is empty. Give at least one image.")
    join = np.concatenate if _are_batches(images, labels, spec[keys[1]].shape) else np.stack
    try:
        return join(images), join(labels)
    except ValueError:
        raise ValueError("The dataset's examples differ in shape. Resize them to one shape.") from None


def _are_batches(images: list[np.ndarray], labels: list[np.ndarray], label_shape: tf.TensorShape) -> bool:
    if not all(x.ndim > 1 and x.shape[:1] == y.shape[:1] for x, y in zip(images, labels, strict=True)):
        return False
    # A single image may happen to be as tall as its one-hot label is long.
    may_be_one_hot = label_shape.rank == 1 and (label_shape[0] or 0) > 1
    return not (may_be_one_hot and _are_one_hot(np.stack(labels)))


def require_classes(
    classifier: keras.Model, image_shape: tuple[int, ...], labels: np.ndarray, name: str = "labels"
) -> None:
    """Raise ValueError unless `classifier` takes such images and has a class for each of `labels`."""
    classes = class_count(classifier, image_shape)
    if labels.max() >= classes:
        raise ValueError(
            f"The classifier has {classes} classes, so `{name}` must lie in 0..{classes - 1}, "
            f"but the largest is {labels.max()}."
        )


def class_count(classifier: keras.Model, image_shape: tuple[int, ...]) -> int:
    """How many logits `classifier` gives for images of this shape, or `ValueError` if it is no classifier."""
    if not isinstance(classifier, keras.Layer):
        raise ValueError(f"The classifier must be a Keras model, but is a {type(classifier).__name__}.")
    expected = getattr(classifier, "input_shape", None)
    if isinstance(expected, tuple) and (
        len(expected) != len(image_shape) + 1
        or any(want not in (None, size) for want, size in zip(expected[1:], image_shape, strict=True))
    ):
        hint = " Add the missing axis: `images[..., None]` for grayscale, `image[None]` for a single image."
        raise ValueError(
            f"The classifier takes images of shape {expected[1:]}, but these are {image_shape}."
            + (hint if len(expected) == len(image_shape) + 2 else "")
        )
    shape = getattr(classifier, "output_shape", None)
    if not isinstance(shape, tuple) or shape[-1] is None:
        with restored(classifier.non_trainable_variables):
            outputs = classifier(tf.zeros((2, *image_shape)), training=False)
        shape = tuple(outputs.shape) if hasattr(outputs, "shape") else type(outputs).__name__
    if not isinstance(shape, tuple) or len(shape) != 2 or shape[1] < 2:
        raise ValueError(
            f"The classifier must return logits (batch, classes), two classes or more, but returns {shape}."
        )
    return int(shape[1])


def _numbers(name: str, values: Any) -> np.ndarray:
    array = np.asarray(values)
    if array.dtype.kind not in "biuf":
        raise ValueError(
            f"`{name}` must be an array of numbers, but is a {type(values).__name__} of dtype {array.dtype}."
        )
    return array


def checked_images(images: Any, *, allow_uint8: bool = False) -> np.ndarray:
    """The part of `checked` that concerns the images."""
    images = _numbers("images", images)
    if images.ndim < 2:
        raise ValueError(
            f"`images` must have one row per example, as in (N, height, width, channels), not {images.shape}."
        )
    if images.size == 0:
        raise ValueError(f"`images` is empty: its shape is {images.shape}. Give at least one image.")
    if allow_uint8 and images.dtype == np.uint8:
        return images
    low, high = float(images.min()), float(images.max())
    if not np.isfinite([low, high]).all():
        raise ValueError("`images` must lie in [0, 1], but hold NaN or infinite values. Remove those images.")
    if low < 0 or high > 1:
        remedy = "Divide by 255" if low >= 0 and high > 2 else "Undo any standardisation, or clip them"
        raise ValueError(
            f"`images` must lie in [0, 1], but range from {low:.8g} to {high:.8g}. "
            f"{remedy}, and normalise inside the model."
        )
    return images


def checked_labels(labels: Any, name: str = "labels") -> np.ndarray:
    """The part of `checked` that concerns the labels."""
    labels = _numbers(name, labels)
    if labels.ndim == 2 and labels.shape[1] == 1:
        labels = labels[:, 0]
    elif labels.ndim == 2 and _are_one_hot(labels):
        labels = labels.argmax(axis=1)
    if labels.ndim != 1:
        raise ValueError(f"`{name}` must be class indices (N,) or one-hot rows, not of shape {labels.shape}.")
    values = labels.astype(np.float64)
    valid = (values >= 0) & (values < 2**31) & (values == np.floor(values))
    if not valid.all():
        raise ValueError(f"`{name}` must be whole numbers from 0 up, but one is {labels[~valid][0]}.")
    return labels.astype(np.int64)


def _are_one_hot(rows: np.ndarray) -> bool:
    return bool(((rows == 0) | (rows == 1)).all() and (rows.sum(axis=1) == 1).all())
