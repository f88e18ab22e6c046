"""A user's plain function as an attack."""

import dataclasses
import inspect
from collections.abc import Callable
from typing import Any

import numpy as np

from roboc_keras.attacks.base import Attack
from roboc_keras.attacks.compiled import CompiledClassifier
from roboc_keras.attacks.examples import Examples
from roboc_keras.balls import Ball


def as_attack(function: Attack | Callable[..., Any], ball: Ball, *, needs_gradients: bool = True) -> Attack:
    """`function(classifier, images, labels) -> images` as an attack. An attack is returned as it is.

    The function also gets `ball`, `seed` and `target`, where it has parameters of those names.
    """
    if isinstance(function, Attack):
        return function
    if isinstance(function, type):
        raise ValueError(
            f"{function.__name__} is a class. Pass an attack, such as {function.__name__}(ball)."
        )
    attack = _Function(ball, function, needs_gradients)
    try:
        inspect.signature(function).bind(None, None, None, **attack.options(ball=ball, seed=0, target=None))
    except TypeError as error:
        raise ValueError(
            "An attack must be a function of (classifier, images, labels), and optionally of `ball`, `seed` "
            f"and `target`, but {function!r} is not: {error}."
        ) from None
    return attack


@dataclasses.dataclass(frozen=True)
class _Function(Attack):
    function: Callable[..., Any]
    uses_gradients: bool

    @property
    def name(self) -> str:
        return getattr(self.function, "__name__", "function").strip("<>")

    @property
    def needs_gradients(self) -> bool:  # type: ignore[override]
        return self.uses_gradients

    @property
    def takes_target(self) -> bool:  # type: ignore[override]
        return bool(self.options(target=None))

    def options(self, **offered: Any) -> dict[str, Any]:
        """Those of `offered` that the function takes."""
        parameters = inspect.signature(self.function).parameters
        return {name: value for name, value in offered.items() if name in parameters}

    def perturb(
        self, classifier: CompiledClassifier, examples: Examples, random: np.random.Generator
    ) -> np.ndarray:
        images = examples.images
        options = self.options(ball=self.ball, seed=int(random.integers(2**31)), target=examples.target)
        found = self.function(classifier.classifier, images.copy(), examples.labels, **options)
        found = np.asarray(found, np.float32)
        if found.shape == images.shape and not np.all(self.ball.contains(images, found)):
            raise ValueError(
                f"The attack {self.name} returned images outside {self.ball} or [0, 1]. "
                "End it with `ball.project(images, candidates)`."
            )
        return found
