"""The threat that training and evaluation assume where neither the user nor the model names one."""

import math
from collections.abc import Sequence

from roboc_keras.balls import Ball

BUDGETS = {"l1": (10.0, 12.0), "l2": (2.0, 0.5), "linf": (0.3, 8 / 255)}
"""By norm, the paper's ε on Fashion-MNIST and on CIFAR-10."""
DEFAULT_NORM = "linf"


def is_mnist_shaped(image_shape: Sequence[int]) -> bool:
    """The paper has settings for 28×28 grey images and for CIFAR. All other images get the second."""
    return tuple(image_shape) == (28, 28, 1)


def default_epsilon(norm: str, image_shape: Sequence[int]) -> float:
    """The paper's ε in `norm`, for images of shape `(height, width, channels)`."""
    if norm not in BUDGETS:
        raise ValueError(f"`norm` must be one of {', '.join(BUDGETS)}, not {norm!r}.")
    mnist, cifar = BUDGETS[norm]
    return mnist if is_mnist_shaped(image_shape) else cifar


def require_pixel_units(ball: Ball, image_shape: Sequence[int]) -> None:
    """Refuse an ε beyond the distance from black to white, which was surely meant for pixels up to 255."""
    values = math.prod(image_shape)
    if ball.epsilon > {"linf": 1, "l2": math.sqrt(values), "l1": values}[ball.name]:
        raise ValueError(
            f"`epsilon` is in pixel units of [0, 1], so {ball.epsilon:g} covers every image. "
            f"Did you mean {ball.epsilon:g}/255?"
        )
