"""How a recipe's sizes follow the amount of data and of time."""

from dataclasses import replace

from roboc_keras.models.wide import WIDTH
from roboc_keras.recipes import named
from roboc_keras.recipes.named import Recipe

_TUNED_FOR_IMAGES = 48_000
_FEW_IMAGES = 10_000
_FEWEST_STEPS = 600
_WIDTH_STEP = 32


def wide_recipe(images: int) -> Recipe:
    """The recipe of `wide_cnn` for a training set of this many images."""
    recipe = named.WIDE if images >= _FEW_IMAGES else named.WIDE_FOR_FEW_IMAGES
    share = images / _TUNED_FOR_IMAGES
    batch_size = recipe.batch_size if images >= 1000 else recipe.batch_size // 2
    # More images need fewer epochs. Fewer images need no more, since the network would learn them by heart.
    epochs = max(recipe.epochs / max(share, 1) ** 0.6, min(_FEWEST_STEPS * batch_size / images, 100))
    width = _rounded(WIDTH * min(share, 1) ** 0.25)
    return replace(recipe, width=max(width, WIDTH // 2), epochs=round(epochs), batch_size=batch_size)


def certified_recipe(images: int, epsilon: float) -> Recipe:
    return named.CERTIFIED


def width_for_time(width: int, share_of_steps: float) -> int:
    """The best width where time allows this share of the steps that `width` is meant for."""
    return _rounded(width * min(share_of_steps**0.3, 2))


def _rounded(width: float) -> int:
    return _WIDTH_STEP * max(round(width / _WIDTH_STEP), 1)
