"""How a recipe's sizes follow the amount of data and of time."""

import math
from dataclasses import replace

from roboc_keras.recipes.named import Recipe

_TUNED_FOR_IMAGES = 48_000
_FEW_IMAGES = 10_000
_FEWEST_STEPS = 600
_WIDTH_STEP = 32


def for_images(recipe: Recipe, images: int) -> Recipe:
    """The wide recipe for a training set of this many images."""
    assert recipe.width is not None
    batch_size = 128 if images >= _FEW_IMAGES else 64 if images >= 1000 else 32
    share = images / _TUNED_FOR_IMAGES
    # More images need fewer epochs. Fewer images need no more, since the network would learn them by heart.
    epochs = recipe.epochs / max(share, 1) ** 0.6
    epochs = max(epochs, min(_FEWEST_STEPS * batch_size / images, 100))
    return replace(
        recipe,
        width=max(_rounded(recipe.width * min(share, 1) ** 0.25), 2 * _WIDTH_STEP),
        pooling=images < _FEW_IMAGES,
        epochs=round(epochs),
        batch_size=batch_size,
        validations=recipe.validations if images >= _FEW_IMAGES else 6,
    )


def width_for_time(width: int, share_of_steps: float) -> int:
    """The best width where time allows this share of the steps that `width` is meant for."""
    return _rounded(width * min(share_of_steps**0.3, 2))


def largest_shift(image_shape: tuple[int, ...]) -> int:
    return math.ceil(min(image_shape[:2]) / 16)


def _rounded(width: float) -> int:
    return _WIDTH_STEP * max(round(width / _WIDTH_STEP), 1)
