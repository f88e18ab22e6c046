"""A user's plain function as an attack."""

import dataclasses
from collections.abc import Callable
from typing import Any

import numpy as np

from roboc_keras.attacks.base import Attack
from roboc_keras.attacks.compiled import CompiledClassifier, Rows
from roboc_keras.balls import Ball


@dataclasses.dataclass(frozen=True)
class _Function(Attack):
    function: Callable[..., Any]

    @property
    def name(self) -> str:
        return getattr(self.function, "__name__", "function")

    def _search(self, victim: CompiledClassifier, rows: Rows, random: np.random.Generator) -> np.ndarray:
        return self.function(victim.classifier, rows["images"], rows["labels"], self.ball)


def as_attack(function: Attack | Callable[..., Any], ball: Ball) -> Attack:
    """`function(classifier, images, labels, ball) -> images` as an attack. An attack is returned as it is."""
    return function if isinstance(function, Attack) else _Function(ball, function)
