"""The one place that chooses a recipe, and combines it with a user's choices."""

import json
import math
import re
from collections.abc import Callable
from dataclasses import asdict, dataclass, fields, replace
from typing import Any

from roboc_keras import balls, files, threats
from roboc_keras.attacks.pgd import even_step
from roboc_keras.recipes import named, sizing
from roboc_keras.recipes.methods import METHODS
from roboc_keras.recipes.named import Recipe
from roboc_keras.recipes.settings import WEIGHTS, Settings
from roboc_keras.training import ShiftAndFlip
from roboc_keras.training.warm_start import COLD_STEPS, PerturbationStore

RESNETS = r"resnet\d+"
OUR_NETWORKS = f"strided_cnn|small_cnn|wide_cnn|certified_cnn|{RESNETS}"
_SHALLOW = ("strided_cnn", "small_cnn", "certified_cnn")
_MOST_CLASSES_FOR_BOUNDS = 16
_SHORTER_EPOCHS = {"mnist": 25, "fashion_mnist_sample": 25}
_L1_STEPS = 4


@dataclass(frozen=True, kw_only=True)
class Facts:
    """What the choice of a recipe needs to know beyond the images' shape."""

    images: int = 48_000
    classes: int = 10
    model_suits_bounds: bool = False
    """Of a user's model."""
    safe_moves: Callable[[ShiftAndFlip], ShiftAndFlip] = lambda moves: moves
    """The part of an augmentation that changes no class."""


def resolve(choices: dict[str, Any], image_shape: tuple[int, ...], facts: Facts | None = None) -> Settings:
    """Fill in what `choices`, a subset of the fields of `Settings`, leaves to the recipe."""
    facts = facts or Facts()
    chosen: dict[str, Any] = {
        "recipe": recipe_name(choices),
        "method": "orthogonal",
        "norm": threats.DEFAULT_NORM,
    } | choices
    _check_choices(chosen)
    chosen.setdefault("epsilon", threats.default_epsilon(chosen["norm"], image_shape))
    threats.require_pixel_units(balls.named(chosen["norm"], chosen["epsilon"]), image_shape)

    overrides = METHODS[chosen["method"]].defaults | chosen
    recipe = choose(chosen, image_shape, facts)
    if "steps" in overrides:  # The attack is then plain PGD, whose steps just cross the ball.
        recipe = replace(recipe, step_in_epsilons=None, noise=0.0, random_start=True)
    if chosen["recipe"] != "paper" and "augment" not in chosen and recipe.augment:
        moves = facts.safe_moves(ShiftAndFlip(math.ceil(recipe.shift_in_sides * min(image_shape[:2]))))
        recipe = replace(
            recipe, augment=bool(moves.padding or moves.flip), shift=moves.padding, mirror=moves.flip
        )
    values = asdict(recipe) | overrides
    if "width" in chosen and values["model"] not in ("wide_cnn", "certified_cnn"):
        raise ValueError(f"`width` is a setting of wide_cnn and certified_cnn, not of {values['model']}.")
    can_start_warm = chosen["norm"] == "linf" and PerturbationStore.fits((facts.images, *image_shape))
    if values["warm_start"] and not can_start_warm:
        values |= {"warm_start": False, "steps": overrides.get("steps", COLD_STEPS)}
    del values["shift_in_sides"]
    step = values.pop("step_in_epsilons") or attack_step(values["steps"])
    values.setdefault("step_size", step * chosen["epsilon"])
    # As they will be read back, so that a wrong type shows now and not when the run resumes.
    return files.typed(json.loads(json.dumps(values, default=str)), Settings)


def recipe_name(choices: dict[str, Any]) -> str:
    return choices.get("recipe", "certified" if choices.get("model") == "certified_cnn" else "fast")


def choose(chosen: dict[str, Any], image_shape: tuple[int, ...], facts: Facts) -> Recipe:
    """The named recipe for these choices and this data, at the size that the data calls for."""
    grey = threats.is_mnist_shaped(image_shape)
    if chosen["recipe"] == "paper":
        return named.PAPER_GREY if grey else named.PAPER_COLOUR
    if chosen["recipe"] == "certified":
        return _certified(chosen, grey, facts)
    few_classes = facts.classes <= _MOST_CLASSES_FOR_BOUNDS
    # Intervals are of no use on a deep network, so to ask for it picks a shallow one.
    shallow = (grey and few_classes) or chosen.get("bound_weight")
    model = chosen.get("model", "strided_cnn" if shallow else "wide_cnn")
    if model == "wide_cnn":
        recipe = replace(sizing.wide_recipe(facts.images), augment=not grey)
        # One sparse step moves too few pixels to stand for an L1 ball.
        return (
            replace(recipe, steps=_L1_STEPS, noise=0.0, random_start=True)
            if chosen["norm"] == "l1"
            else recipe
        )
    if not re.fullmatch(OUR_NETWORKS, model):
        recipe = replace(named.GOING_ON, augment=not grey)
    elif grey:
        recipe = replace(
            named.SMALL_GREY, epochs=_SHORTER_EPOCHS.get(chosen["dataset"], named.SMALL_GREY.epochs)
        )
    else:
        recipe = named.SHALLOW if model in _SHALLOW else named.RESNET
    suits = few_classes and (model in _SHALLOW or facts.model_suits_bounds)
    bounded = suits and chosen["norm"] == "linf" and chosen["method"] == "orthogonal"
    recipe = replace(recipe, model=model)
    return named.with_bounds(recipe) if chosen.get("bound_weight", bounded) else recipe


def _certified(chosen: dict[str, Any], grey: bool, facts: Facts) -> Recipe:
    if chosen["norm"] != "linf":
        raise ValueError(
            f"Certified training is for the norm linf, not {chosen['norm']}. A model that it has trained can "
            "be certified in any norm."
        )
    recipe = sizing.certified_recipe(facts.images, chosen["epsilon"])
    model = chosen.get("model", recipe.model)
    if not re.fullmatch(OUR_NETWORKS, model):  # A user's weights are worth keeping.
        gentle = named.GOING_ON
        recipe = replace(
            recipe, optimizer=gentle.optimizer, learning_rate=gentle.learning_rate, epochs=gentle.epochs
        )
    width = recipe.width if model == recipe.model else None
    return replace(recipe, model=model, width=width, augment=not grey)


def attack_step(steps: int) -> float:
    """A step size, in units of ε, with which `steps` steps can cross the ball."""
    return min(1.0, even_step(1.0, steps))


def _check_choices(chosen: dict[str, Any]) -> None:
    if unknown := sorted(chosen.keys() - {field.name for field in fields(Settings)}):
        raise ValueError(f"There is no setting `{unknown[0]}`. See rk.recipes.Settings.")
    for name, known in (("recipe", ("fast", "certified", "paper")), ("method", METHODS)):
        if chosen[name] not in known:
            raise ValueError(f"`{name}` must be one of {', '.join(known)}, not {chosen[name]!r}.")
    for name in WEIGHTS:
        if name in chosen and not METHODS[chosen["method"]].takes(name):
            users = ", ".join(key for key, other in METHODS.items() if other.takes(name))
            raise ValueError(f"The method {chosen['method']} has no `{name}`. That is a weight of {users}.")
    if {"minutes", "epochs"} <= chosen.keys():
        raise ValueError("`minutes` and `epochs` both set the length of training. Give one of them.")
    if "preprocess" in chosen and re.fullmatch(OUR_NETWORKS, chosen.get("model", "wide_cnn")):
        raise ValueError("`preprocess` is the input range of a model of your own. Name that with `model`.")
