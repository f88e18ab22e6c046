"""The one place where users' images and labels are checked."""

from typing import Any

import keras
import numpy as np

from roboc_keras.state import restored


def checked(
    images: Any, labels: Any, classifier: keras.Model | None = None, *, allow_uint8: bool = False
) -> tuple[np.ndarray, np.ndarray]:
    """Return `images` as an array, not copied, and `labels` as int64 `(N,)`, or raise `ValueError`.

    `images` are `(N, height, width, channels)` in [0, 1]; with `allow_uint8`, bytes pass unscaled as well.
    `labels` are whole numbers, `(N,)` or `(N, 1)`, or one-hot rows. With a `classifier`, both must fit it.
    """
    images = checked_images(images, allow_uint8=allow_uint8)
    labels = _checked_labels(_numbers("labels", labels))
    if len(labels) != len(images):
        raise ValueError(f"There are {len(images)} images but {len(labels)} labels. Give one label each.")
    if classifier is not None:
        require_classes(classifier, images.shape[1:], labels)
    return images, labels


def require_classes(classifier: keras.Model, image_shape: tuple[int, ...], labels: np.ndarray) -> None:
    """Raise ValueError unless `classifier` takes such images and has a class for each of `labels`."""
    classes = class_count(classifier, image_shape)
    if labels.max() >= classes:
        raise ValueError(
            f"The classifier has {classes} classes, so `labels` must lie in 0..{classes - 1}, "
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
        raise ValueError(f"The classifier takes images of shape {expected[1:]}, but these are {image_shape}.")
    shape = getattr(classifier, "output_shape", None)
    if not isinstance(shape, tuple) or shape[-1] is None:
        with restored(classifier.non_trainable_variables):
            outputs = classifier(keras.ops.zeros((2, *image_shape), "float32"), training=False)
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
    if images.ndim != 4:
        raise ValueError(
            f"`images` must have shape (N, height, width, channels), but have {images.shape}. "
            "Add the missing axis: `images[..., None]` for grayscale, `image[None]` for a single image."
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


def _checked_labels(labels: np.ndarray) -> np.ndarray:
    if labels.ndim == 2 and labels.shape[1] == 1:
        labels = labels[:, 0]
    elif labels.ndim == 2 and ((labels == 0) | (labels == 1)).all() and (labels.sum(axis=1) == 1).all():
        labels = labels.argmax(axis=1)
    if labels.ndim != 1:
        raise ValueError(
            f"`labels` must be class indices (N,) or one-hot rows, but have shape {labels.shape}."
        )
    values = labels.astype(np.float64)
    valid = (values >= 0) & (values < 2**31) & (values == np.floor(values))
    if not valid.all():
        raise ValueError(f"`labels` must be whole numbers from 0 up, but one is {labels[~valid][0]}.")
    return labels.astype(np.int64)
