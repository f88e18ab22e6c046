"""Every number of the two recipes, and how a user's choices combine with them."""

import math
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from roboc_keras.attacks.pgd import even_step
from roboc_keras.evaluation.paper import BUDGETS
from roboc_keras.recipes.methods import METHODS


@dataclass(frozen=True, kw_only=True)
class Settings:
    """All that decides the result of a run. `config.json` stores it; docs/training.md explains it."""

    dataset: str
    data_dir: str | None = None
    image_size: tuple[int, int] | None = None
    train_examples: int | None = None
    seed: int = 0

    recipe: str
    method: str
    model: str
    relu: bool = False
    """Whether a ResNet has ReLU in place of the paper's PReLU."""
    scale: float = 10.0
    alpha: float
    beta: float = 0.0
    bound_weight: float = 0.0
    natural_share: float = 1.0
    bound_share: float = 1.0

    norm: str
    epsilon: float
    steps: int
    step_size: float
    random_start: bool = True
    ramp: float = 0.0
    """The part of training over which ε grows."""
    warm_start: bool = False
    adaptive: bool = False
    """Whether the inner attack grows when validation shows that the model is evading it."""

    optimizer: str
    learning_rate: float
    rate_drops: tuple[float, ...] = ()
    """For SGD, the parts of training after which the rate is divided by ten."""
    weight_decay: float
    epochs: int
    batch_size: int = 128
    augment: bool = False

    @property
    def weights(self) -> dict[str, float]:
        """Whichever of `alpha` and `beta` the method has."""
        return {name: getattr(self, name) for name in _WEIGHTS if METHODS[self.method].takes(name)}


RESNET = r"resnet\d+"
_WEIGHTS = ("alpha", "beta")

# The paper has one column of settings for MNIST and Fashion-MNIST and one for CIFAR. Any images other
# than 28×28 grey ones get the second.
_COLUMNS: dict[str, dict[str, Any]] = {
    "mnist": {"alpha": 0.3},
    "cifar": {"alpha": 0.15, "model": "resnet32"},
}
_PAPER = {"optimizer": "sgd", "learning_rate": 0.1}
_FAST = {"optimizer": "adamw", "weight_decay": 0.02, "warm_start": True, "natural_share": 0.25}
_RECIPES: dict[str, dict[str, dict[str, Any]]] = {
    "paper": {
        "mnist": _PAPER
        | {"model": "small_cnn", "epochs": 80, "rate_drops": (35 / 80, 60 / 80, 75 / 80)}
        | {"weight_decay": 2e-4, "steps": 40},
        "cifar": _PAPER
        | {"epochs": 180, "rate_drops": (100 / 180, 150 / 180, 175 / 180)}
        | {"weight_decay": 5e-4, "steps": 10, "augment": True},
    },
    "fast": {
        "mnist": _FAST | {"model": "strided_cnn", "epochs": 40, "learning_rate": 2e-3, "ramp": 0.2},
        "cifar": _FAST | {"epochs": 30, "learning_rate": 5e-3, "ramp": 0.15},
    },
}
_FAST_EPOCHS = {"mnist": 25, "fashion_mnist_sample": 25}
_PAPER_STEP = {"mnist": 1 / 30, "cifar": 1 / 4}
_BOUNDED = {"bound_weight": 0.3, "bound_share": 0.5, "steps": 1}
_UNBOUNDED = {"steps": 2, "adaptive": True}
# Tuned on CIFAR-10 at 8/255. A user's network, which may come with good weights, gets the gentler settings.
_OUR_RESNET = {"relu": True, "learning_rate": 0.015, "steps": 1}


def resolve(
    choices: dict[str, Any], image_shape: tuple[int, ...], own_model_suits_bounds: bool = False
) -> Settings:
    """Fill in what `choices`, a subset of the fields of `Settings`, leaves to the recipe."""
    chosen = {"recipe": "fast", "method": "orthogonal", "norm": "linf"} | choices
    column = "mnist" if tuple(image_shape) == (28, 28, 1) else "cifar"
    for name, known in (("recipe", _RECIPES), ("method", METHODS), ("norm", BUDGETS)):
        if chosen[name] not in known:
            raise ValueError(f"`{name}` must be one of {', '.join(known)}, not {chosen[name]!r}.")

    method = METHODS[chosen["method"]]
    for name in _WEIGHTS:
        if name in chosen and not method.takes(name):
            users = ", ".join(key for key, other in METHODS.items() if other.takes(name))
            raise ValueError(f"The method {chosen['method']} has no `{name}`. That is a weight of {users}.")
    epsilon = BUDGETS[chosen["norm"]][column == "cifar"]
    values: dict[str, Any] = _COLUMNS[column] | _RECIPES[chosen["recipe"]][column] | {"epsilon": epsilon}
    if chosen["recipe"] == "fast":
        model = chosen.get("model", values["model"])
        suits = model in ("strided_cnn", "small_cnn") or own_model_suits_bounds
        by_default = suits and chosen["norm"] == "linf" and chosen["method"] == "orthogonal"
        values |= _BOUNDED if chosen.get("bound_weight", by_default) else _UNBOUNDED
        if column == "cifar" and re.fullmatch(RESNET, model):
            values |= _OUR_RESNET
        values["epochs"] = _FAST_EPOCHS.get(chosen["dataset"], values["epochs"])
        # Shifts and flips can change the class of other images: a digit, an arrow, a left or right hand.
        values["augment"] = Path(chosen["dataset"]).name.lower().startswith("cifar")
    values |= method.defaults | chosen

    reach = attack_step(values["steps"])
    if values["recipe"] == "paper" and not ("steps" in chosen or "steps" in method.defaults):
        reach = _PAPER_STEP[column]
    values.setdefault("step_size", reach * values["epsilon"])
    settings = Settings(**values)
    _check(settings)
    return settings


def attack_step(steps: int) -> float:
    """A step size, in units of ε, with which `steps` steps can cross the ball."""
    return min(1.0, even_step(1.0, steps))


def _check(settings: Settings) -> None:
    for name in ("epochs", "batch_size", "steps", "learning_rate", "scale", "train_examples"):
        if (value := getattr(settings, name)) is not None and not 0 < value < math.inf:
            raise ValueError(f"`{name}` must be above 0, but is {value}.")
    if settings.norm == "linf" and settings.epsilon > 1:
        raise ValueError(
            f"`epsilon` is in pixel units of [0, 1], so {settings.epsilon:g} covers every image. "
            f"Did you mean {settings.epsilon:g}/255?"
        )
