"""How a recipe's sizes follow the amount of data and of time."""

from dataclasses import replace

from roboc_keras.recipes import named
from roboc_keras.recipes.named import Recipe

_TUNED_FOR_IMAGES = 48_000
_FEW_IMAGES = 10_000
_TUNED_FOR_EPSILON = 2 / 255
_MOST_FOR_SMALL_EPSILON = 0.4
"""From this bound weight on, which is from about 7/255, the recipe for a large ε takes over."""
_NARROWEST = 64
_WIDTH_STEP = 32


def wide_recipe(images: int) -> Recipe:
    """The recipe of `wide_cnn` for a training set of this many images."""
    return _for_images(named.WIDE if images >= _FEW_IMAGES else named.WIDE_FOR_FEW_IMAGES, images, 600)


def certified_recipe(images: int, epsilon: float) -> Recipe:
    """The larger ε is, the less linear bounds prove beyond intervals, and the more the bound term weighs."""
    recipe, ratio = named.CERTIFIED_FOR_SMALL_EPSILON, epsilon / _TUNED_FOR_EPSILON
    weight = recipe.bound_weight * max(ratio, ratio**2)
    recipe = replace(recipe, bound_weight=weight) if weight < _MOST_FOR_SMALL_EPSILON else named.CERTIFIED
    if images < _FEW_IMAGES:  # The clean images give the statistics of BatchNorm, so they must not be fewer.
        bound_share = min(2 * recipe.bound_share, 1.0)
        recipe = replace(
            recipe, batch_size=64, shift_in_sides=1 / 8, natural_share=1.0, bound_share=bound_share
        )
    return _for_images(recipe, images, 2000)


def _for_images(recipe: Recipe, images: int, fewest_steps: int) -> Recipe:
    assert recipe.width is not None
    share = images / _TUNED_FOR_IMAGES
    batch_size = recipe.batch_size if images >= 1000 else recipe.batch_size // 2
    # More images need fewer epochs. Fewer images need no more, since the network would learn them by heart.
    epochs = max(recipe.epochs / max(share, 1) ** 0.6, min(fewest_steps * batch_size / images, 100))
    width = max(_rounded(recipe.width * min(share, 1) ** 0.25), _NARROWEST)
    return replace(recipe, width=width, epochs=round(epochs), batch_size=batch_size)


def width_for_time(width: int, share_of_steps: float) -> int:
    """The best width where time allows this share of the steps that `width` is meant for."""
    return _rounded(width * min(share_of_steps**0.3, 2))


def _rounded(width: float) -> int:
    return _WIDTH_STEP * max(round(width / _WIDTH_STEP), 1)
