"""Every recipe, as a named value. `choice` picks one for a run."""

from dataclasses import dataclass, replace

from roboc_keras.models import certified, wide
from roboc_keras.recipes.settings import Hyperparameters


@dataclass(frozen=True, kw_only=True)
class Recipe(Hyperparameters):
    step_in_epsilons: float | None = None
    """The length of an attack step. None lets the steps just cross the ball."""
    shift_in_sides: float = 1 / 8
    """The largest shift that the fast recipes consider, as a part of the image's shorter side."""


# Xu, Li and Yang (2021) have one column of settings for MNIST and Fashion-MNIST, and one for CIFAR.
PAPER_GREY = Recipe(
    model="small_cnn",
    alpha=0.3,
    steps=40,
    step_in_epsilons=1 / 30,
    optimizer="sgd",
    learning_rate=0.1,
    rate_drops=(35 / 80, 60 / 80, 75 / 80),
    weight_decay=2e-4,
    epochs=80,
)
PAPER_COLOUR = replace(
    PAPER_GREY,
    model="resnet32",
    alpha=0.15,
    steps=10,
    step_in_epsilons=1 / 4,
    rate_drops=(100 / 180, 150 / 180, 175 / 180),
    weight_decay=5e-4,
    epochs=180,
    augment=True,
)

SMALL_GREY = Recipe(
    model="strided_cnn",
    alpha=0.3,
    natural_share=0.25,
    balance=1.0,
    steps=2,
    ramp=0.2,
    warm_start=True,
    adaptive=True,
    optimizer="adamw",
    learning_rate=2e-3,
    weight_decay=0.02,
    epochs=40,
)
"""For 28×28 grey images, usually `with_bounds`."""

SHALLOW = replace(SMALL_GREY, alpha=0.15, ramp=0.15, learning_rate=5e-3, epochs=30, augment=True)
"""For `strided_cnn` and `small_cnn` on other images."""

RESNET = replace(SHALLOW, model="resnet32", relu=True, learning_rate=0.015, steps=1)

WIDE = Recipe(
    model="wide_cnn",
    width=wide.WIDTH,
    alpha=0.0,
    cross_entropy_weight=0.5,
    natural_share=0.25,
    balance=1.0,
    steps=1,
    random_start=False,
    noise=1.0,
    ramp=0.1,
    adaptive=True,
    optimizer="muon",
    learning_rate=0.02,
    weight_decay=0.05,
    epochs=24,
    whole_batches=True,
    validations=12,
    augment=True,
    shift_in_sides=1 / 16,
)
"""For all but small grey images. `sizing` fits its width and epochs to their number."""

WIDE_FOR_FEW_IMAGES = replace(
    WIDE,
    pooling=True,
    balance=1.3,
    weight_decay=0.1,
    epochs=30,
    batch_size=64,
    validations=6,
    shift_in_sides=1 / 8,
)
"""The network learns a small class by heart, which undoes part of the balancing, so that is overdone."""

CERTIFIED_FOR_SMALL_EPSILON = Recipe(
    model="certified_cnn",
    width=certified.WIDTH,
    alpha=0.1,
    cross_entropy_weight=0.5,
    bound_weight=0.03,
    natural_share=0.5,
    bound_share=0.125,
    balance=1.0,
    steps=1,
    random_start=False,
    epsilon_factor=1.5,
    ramp=0.2,
    optimizer="muon",
    muon_for_dense=True,
    learning_rate=0.02,
    weight_decay=0.05,
    epochs=32,
    whole_batches=True,
    validations=4,
    shift_in_sides=1 / 16,
)
"""At 2/255. The attack makes the network robust, and the bound term only keeps it easy for linear bounds."""

CERTIFIED = replace(
    CERTIFIED_FOR_SMALL_EPSILON,
    cross_entropy_weight=1.5,
    bound_weight=0.5,
    bound_share=1.0,
    epsilon_factor=1.1,
    sparse_steps=True,
    adam_ratio=0.25,
    learning_rate=0.04,
    epochs=30,
    batch_size=256,
    validations=5,
    shift_in_sides=1 / 32,
)
"""For a large ε, where intervals are nearly the whole of the proof."""

GOING_ON = Recipe(
    model="",
    alpha=0.15,
    cross_entropy_weight=0.5,
    natural_share=0.25,
    balance=1.0,
    steps=2,
    ramp=0.15,
    adaptive=True,
    optimizer="adamw",
    learning_rate=5e-4,
    weight_decay=0.02,
    epochs=10,
    augment=True,
)
"""For a user's model, whose weights are worth keeping."""


def with_bounds(recipe: Recipe) -> Recipe:
    """Nothing can hide from the bound term, so beside it one cold attack step does as well as more."""
    return replace(recipe, bound_weight=0.3, bound_share=0.5, steps=1, warm_start=False, adaptive=False)
