"""Turn a network's own input convention into layers that take images in [0, 1]."""

import re
from collections.abc import Callable
from typing import Any

import keras
import numpy as np

from roboc_keras.layers import Tensor

Preprocess = Callable[[np.ndarray], Any] | tuple[float, float] | str

_IMAGENET_MEAN, _IMAGENET_DEVIATION = np.array([0.485, 0.456, 0.406]), np.array([0.229, 0.224, 0.225])
_NAMED = {
    "imagenet": (False, (1 / _IMAGENET_DEVIATION).tolist(), (-_IMAGENET_MEAN / _IMAGENET_DEVIATION).tolist()),
    "caffe": (True, 255.0, [-103.939, -116.779, -123.68]),
}


def converted(images: Tensor, preprocess: Preprocess, name: str) -> Tensor:
    """Symbolic `images` in [0, 1], as the network expects them.

    A function is measured and replaced by a `Rescaling`, since a model that held the function itself could
    not be loaded in safe mode.
    """
    reverse, scale, offset = conversion(preprocess, images.shape[-1])
    images = keras.ops.flip(images, axis=-1) if reverse else images
    # Where channels come first by default, Keras would lay a plain list of scales along the first axis.
    scale = [[scale]] if isinstance(scale, list) else scale
    return keras.layers.Rescaling(scale, offset, dtype="float32", name=name)(images)


def conversion(preprocess: Preprocess, channels: int) -> tuple[bool, Any, Any]:
    """Whether `preprocess` reverses the channels, and then the scale and offset of pixels in [0, 1]."""
    if callable(preprocess):
        return _measure(preprocess, channels)
    if isinstance(preprocess, str) and preprocess.lower() in _NAMED:
        if channels != 3:
            raise ValueError(
                f"`preprocess={preprocess!r}` is for 3 channels, but the images have {channels}."
            )
        return _NAMED[preprocess.lower()]
    if isinstance(preprocess, str) and preprocess.lower().startswith("mean="):
        return False, *_standardisation(preprocess, channels)
    low, high = _checked_range(preprocess)
    return False, high - low, low


def _standardisation(text: str, channels: int) -> tuple[Any, Any]:
    """The scale and offset for "mean=0.1,std=0.3", where each may also list one value per channel."""
    try:
        means, deviations = re.split(r"[,;\s]+std=", text.lower().removeprefix("mean="))
        mean, deviation = (np.array(part.strip("()[] ").split(","), float) for part in (means, deviations))
        if (
            {mean.size, deviation.size} <= {1, channels}
            and np.isfinite([*mean, *deviation]).all()
            and deviation.min() > 0
        ):
            mean, deviation = np.broadcast_arrays(mean.squeeze(), deviation.squeeze())
            return (1 / deviation).tolist(), (-mean / deviation).tolist()
    except ValueError:
        pass
    raise ValueError(
        f'`preprocess` must be like "mean=0.5,std=0.25", with one value each or one for each of the '
        f"{channels} channel(s), but got {text!r}."
    )


def _checked_range(pair: Any) -> tuple[float, float]:
    try:
        low, high = np.asarray(pair, float).tolist()
        if -np.inf < low < high < np.inf:
            return low, high
    except TypeError, ValueError:
        pass
    raise ValueError(
        '`preprocess` must be a range such as (-1, 1), "imagenet", "caffe", "mean=0.5,std=0.25", or a '
        f"function of pixels from 0 to 255 such as resnet50.preprocess_input, but got {pair!r}."
    )


def _measure(preprocess: Callable[[np.ndarray], Any], channels: int) -> tuple[bool, Any, Any]:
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
