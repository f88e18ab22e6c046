"""The methods that `--method` names: each is a head, an objective and the defaults in which it differs."""

from collections.abc import Callable
from dataclasses import dataclass, field, fields
from typing import Any

import keras

from roboc_keras import objectives
from roboc_keras.layers import MaxMahalanobisDense, NamedDense, OrthogonalDense


def ordinary_head(units: int, scale: float, class_names: tuple[str, ...] | None) -> keras.Layer:
    return NamedDense(units, class_names=class_names)


@dataclass(frozen=True)
class Method:
    """Each field of `objective` that is also a field of `Settings` is filled in from there."""

    objective: type[objectives.Objective]
    head: Callable[..., keras.Layer] = ordinary_head
    defaults: dict[str, Any] = field(default_factory=dict)

    def takes(self, setting: str) -> bool:
        return setting in {item.name for item in fields(self.objective)}


_FGSM = {"steps": 1, "random_start": False, "warm_start": False, "adaptive": False}
# Pairing needs the clean logits of the whole batch, so a clean term on a part of it would save nothing.
_PAIRED = {"natural_share": 1.0}

METHODS = {
    "orthogonal": Method(objectives.Compactness, OrthogonalDense),
    "standard": Method(objectives.CrossEntropy, defaults={"alpha": 1.0}),
    "fgsm_at": Method(objectives.CrossEntropy, defaults={"alpha": 0.0} | _FGSM),
    "pgd_at": Method(objectives.CrossEntropy, defaults={"alpha": 0.0}),
    "alp": Method(objectives.LogitPairing, defaults={"beta": objectives.LogitPairing.beta} | _PAIRED),
    "trades": Method(objectives.Trades, defaults={"beta": objectives.Trades.beta} | _PAIRED),
    "mmc": Method(objectives.Compactness, MaxMahalanobisDense),
}
