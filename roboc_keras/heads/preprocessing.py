"""Turn a network's own input convention into layers that take images in [0, 1]."""

from collections.abc import Callable
from typing import Any

import keras
import numpy as np

from roboc_keras.layers import Tensor

Preprocess = Callable[[np.ndarray], Any] | tuple[float, float]


def converted(images: Tensor, preprocess: Preprocess, name: str) -> Tensor:
    """Symbolic `images` in [0, 1], as the network expects them.

    A function is measured and replaced by a `Rescaling`, since a model that held the function itself could
    not be loaded in safe mode.
    """
    if callable(preprocess):
        reverse, scale, offset = _measure(preprocess, images.shape[-1])
        images = keras.ops.flip(images, axis=-1) if reverse else images
    else:
        low, high = _checked_range(preprocess)
        scale, offset = high - low, low
    return keras.layers.Rescaling(scale, offset, dtype="float32", name=name)(images)


def _checked_range(pair: Any) -> tuple[float, float]:
    try:
        low, high = np.asarray(pair, float).tolist()
        if -np.inf < low < high < np.inf:
            return low, high
    except (TypeError, ValueError):
        pass
    raise ValueError(
        "`preprocess` must be a range such as (-1, 1), or a function of pixels from 0 to 255 such as "
        f"keras.applications.resnet50.preprocess_input, but got {pair!r}."
    )


def _measure(preprocess: Callable[[np.ndarray], Any], channels: int) -> tuple[bool, Any, Any]:
    """Whether `preprocess` reverses the channels, and each channel's scale and offset after that."""
    probes = np.random.default_rng(0).random((4, 8, 8, channels))
    probes[0], probes[1] = 0, 1
    outputs = keras.ops.convert_to_numpy(preprocess((255 * probes).astype("float32"))).astype(float)
    if outputs.shape == probes.shape:
        offset = outputs[0, 0, 0]
        scale = outputs[1, 0, 0] - offset
        for reverse, ordered in (False, probes), (True, probes[..., ::-1]):
            if np.all(np.abs(ordered * scale + offset - outputs) < 1e-4 * np.abs(scale)):
                return reverse, scale.tolist(), offset.tolist()
    raise ValueError(
        "`preprocess` may only scale, shift and reverse the channels. Do anything else in the model."
    )
