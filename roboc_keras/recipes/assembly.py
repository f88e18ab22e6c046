"""From settings to a classifier and a compiled trainer."""

from collections.abc import Sequence
from dataclasses import replace

import keras

from roboc_keras import balls, models
from roboc_keras.attacks import PGD
from roboc_keras.data import Dataset
from roboc_keras.recipes import own_models
from roboc_keras.recipes.methods import METHODS
from roboc_keras.recipes.settings import Settings
from roboc_keras.training import AdversarialTrainer, FusedAdamW, MomentumSGD, Muon, ShiftAndFlip, Trapezoid

_RAMP_STEPS_PER_EPSILON = 500
_DEAD_ZONES = (0.2, 0.45)


def build_classifier(settings: Settings, dataset: Dataset) -> keras.Model:
    """A fresh classifier; the same seed gives the same weights."""
    head = build_head(settings, dataset)
    if (model := own_models.load(settings.model, settings.preprocess)) is not None:
        return own_models.with_head(model, head)[0]
    height, width, channels = dataset.image_shape
    shape = (height, width, channels)
    if settings.model == "wide_cnn":
        return models.wide_cnn(
            shape, head=head, width=settings.width or models.wide.WIDTH, pooling=settings.pooling
        )
    if settings.model == "certified_cnn":
        width, dead_zone = settings.width or models.certified.WIDTH, _dead_zone(settings)
        return models.certified_cnn(shape, head=head, width=width, dead_zone=dead_zone)
    if settings.model == "strided_cnn":
        return models.strided_cnn(shape, head=head)
    if settings.model == "small_cnn":
        return models.small_cnn(shape, head=head, for_bounds=settings.recipe != "paper")
    depth = int(settings.model.removeprefix("resnet"))
    return models.resnet32(shape, depth=depth, head=head, relu=settings.relu)


def build_head(settings: Settings, dataset: Dataset) -> keras.Layer:
    """The method's head. It also seeds Keras, for the layers that are made next."""
    keras.utils.set_random_seed(settings.seed)
    return METHODS[settings.method].head(dataset.classes, settings.scale, class_names=dataset.class_names)


def build_trainer(
    settings: Settings,
    classifier: keras.Model,
    total_steps: int,
    precision: str = "float32",
    class_counts: Sequence[int] | None = None,
) -> AdversarialTrainer:
    """A compiled trainer whose schedules span `total_steps` batches."""
    method = METHODS[settings.method]
    objective = method.objective(**{key: value for key, value in vars(settings).items() if method.takes(key)})
    if not objective.robust_weight:  # The clean term is all there is to learn from.
        objective = replace(objective, natural_share=1.0)
    ball = balls.named(settings.norm, settings.training_epsilon)
    trainer = AdversarialTrainer(
        classifier,
        objective,
        PGD(ball, settings.steps, settings.epsilon_factor * settings.step_size, settings.random_start),
        ramp_steps=_ramp_steps(settings, total_steps),
        warm_start=settings.warm_start,
        noise=settings.noise,
        class_counts=[n**settings.balance for n in class_counts]
        if settings.balance and class_counts
        else None,
        augmentation=ShiftAndFlip(settings.shift, settings.mirror) if settings.augment else None,
        precision=precision,
        seed=settings.seed,
    )
    # Keras's default of jit_compile="auto" is the right one: XLA on a GPU, and never on a CPU.
    trainer.compile(_optimizer(settings, total_steps))
    return trainer


def _dead_zone(settings: Settings) -> float:
    """Only near-binary images withstand a large Linf ε. Under a small one, the shades of grey matter."""
    least, most = _DEAD_ZONES
    large = settings.norm == "linf" and settings.training_epsilon >= least
    return min(settings.training_epsilon, most) if large else 0.0


def _ramp_steps(settings: Settings, total_steps: int) -> int:
    """If the box outgrows what a young network has learnt, the bound term switches every unit off."""
    fewest = _RAMP_STEPS_PER_EPSILON * settings.epsilon if settings.ramp and settings.bound_weight else 0
    return round(max(settings.ramp * total_steps, fewest))


def _optimizer(settings: Settings, total_steps: int) -> keras.Optimizer:
    if settings.optimizer == "sgd":
        rate = keras.optimizers.schedules.PiecewiseConstantDecay(
            [round(drop * total_steps) - 1 for drop in settings.rate_drops],
            [settings.learning_rate / 10**drops for drops in range(len(settings.rate_drops) + 1)],
        )
        return MomentumSGD(rate, momentum=0.9, l2=settings.weight_decay)
    if settings.optimizer == "muon":
        rate = Trapezoid(
            settings.learning_rate, total_steps, min(50, total_steps // 10), round(0.7 * total_steps)
        )
        return Muon(
            rate,
            settings.weight_decay,
            adam_ratio=settings.adam_ratio,
            dense=settings.muon_for_dense,
            sparse=settings.sparse_steps,
        )
    if settings.optimizer != "adamw":
        raise ValueError(f"`optimizer` must be muon, adamw or sgd, not {settings.optimizer!r}.")
    rate = Trapezoid(settings.learning_rate, total_steps, min(100, total_steps // 10), total_steps // 2)
    optimizer = FusedAdamW(rate, weight_decay=settings.weight_decay, epsilon=1e-8, global_clipnorm=1.0)
    optimizer.exclude_from_weight_decay(var_names=["bias", "alpha", "beta", "gamma"])
    return optimizer
