"""The methods that `--method` names: each is a head, an objective and the defaults in which it differs."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import keras

from roboc_keras import objectives
from roboc_keras.layers import NamedDense, OrthogonalDense


@dataclass(frozen=True)
class Method:
    head: Callable[..., keras.Layer]
    objective: Callable[..., objectives.Objective]
    defaults: dict[str, Any] = field(default_factory=dict)


def _ordinary_head(units: int, scale: float, class_names: tuple[str, ...] | None) -> keras.Layer:
    return NamedDense(units, class_names=class_names)


METHODS = {
    "orthogonal": Method(OrthogonalDense, objectives.Compactness),
    "standard": Method(_ordinary_head, objectives.CrossEntropy, {"alpha": 1.0}),
    "pgd_at": Method(_ordinary_head, objectives.CrossEntropy, {"alpha": 0.0}),
}
