"""From settings to a classifier and a compiled trainer."""

import re
from dataclasses import replace
from pathlib import Path

import keras

from roboc_keras import balls, bounds, heads, models
from roboc_keras.attacks import PGD
from roboc_keras.data import Dataset
from roboc_keras.layers import CenterDense
from roboc_keras.recipes.methods import METHODS
from roboc_keras.recipes.settings import RESNET, Settings
from roboc_keras.training import AdversarialTrainer, FusedAdamW, MomentumSGD, ShiftAndFlip, Trapezoid

_DEEPEST_FOR_BOUNDS = 8
_RAMP_STEPS_PER_EPSILON = 500


def own_model(model: str | None) -> keras.Model | None:
    """The user's model if `model` is the path of one, None if it names a network of ours."""
    if model is None or re.fullmatch(f"strided_cnn|small_cnn|{RESNET}", model):
        return None
    if not (model.endswith(".keras") and Path(model).is_file()):
        raise ValueError(
            f"The model must be strided_cnn, small_cnn, resnet32 (or another depth 6n + 2) or an existing "
            f".keras file, not {model!r}."
        )
    try:
        return keras.saving.load_model(model, compile=False)
    except (TypeError, KeyError, NotImplementedError) as error:
        raise ValueError(f"{model} cannot be loaded: {str(error).splitlines()[0]}") from error


def suits_bounds(model: keras.Model) -> bool:
    """Intervals widen with every layer, and BatchNorm moves the network that they describe."""
    weights = [weight.name for weight in model.weights]
    shallow = weights.count("kernel") <= _DEEPEST_FOR_BOUNDS and "moving_mean" not in weights
    return shallow and bounds.obstacle(model) is None


def build_classifier(settings: Settings, dataset: Dataset) -> keras.Model:
    """A fresh classifier; the same seed gives the same weights."""
    keras.utils.set_random_seed(settings.seed)
    head = METHODS[settings.method].head(dataset.classes, settings.scale, class_names=dataset.class_names)
    if (model := own_model(settings.model)) is not None:
        if not isinstance(head, CenterDense) or isinstance(heads.head(model), type(head)):
            return model
        return heads.with_orthogonal_head(
            model, dataset.classes, scale=settings.scale, class_names=dataset.class_names, kind=type(head)
        )
    height, width, channels = dataset.image_shape
    shape = (height, width, channels)
    if settings.model == "strided_cnn":
        return models.strided_cnn(shape, head=head)
    if settings.model == "small_cnn":
        return models.small_cnn(shape, head=head, for_bounds=settings.recipe == "fast")
    depth = int(settings.model.removeprefix("resnet"))
    return models.resnet32(shape, depth=depth, head=head, relu=settings.relu)


def build_trainer(
    settings: Settings, classifier: keras.Model, total_steps: int, precision: str = "float32"
) -> AdversarialTrainer:
    """A compiled trainer whose schedules span `total_steps` batches."""
    method = METHODS[settings.method]
    objective = method.objective(**{key: value for key, value in vars(settings).items() if method.takes(key)})
    if not objective.robust_weight:  # The clean term is all there is to learn from.
        objective = replace(objective, natural_share=1.0)
    ball = balls.named(settings.norm, settings.epsilon)
    trainer = AdversarialTrainer(
        classifier,
        objective,
        PGD(ball, settings.steps, settings.step_size, settings.random_start),
        ramp_steps=_ramp_steps(settings, total_steps),
        warm_start=settings.warm_start,
        augmentation=ShiftAndFlip() if settings.augment else None,
        precision=precision,
        seed=settings.seed,
    )
    # Keras's default of jit_compile="auto" is the right one: XLA on a GPU, and never on a CPU.
    trainer.compile(_optimizer(settings, total_steps))
    return trainer


def _ramp_steps(settings: Settings, total_steps: int) -> int:
    """If the box outgrows what a young network has learnt, the bound term switches every unit off."""
    least = _RAMP_STEPS_PER_EPSILON * settings.epsilon if settings.ramp and settings.bound_weight else 0
    return round(max(settings.ramp * total_steps, least))


def _optimizer(settings: Settings, total_steps: int) -> keras.Optimizer:
    if settings.optimizer == "sgd":
        rate = keras.optimizers.schedules.PiecewiseConstantDecay(
            [round(drop * total_steps) - 1 for drop in settings.rate_drops],
            [settings.learning_rate / 10**drops for drops in range(len(settings.rate_drops) + 1)],
        )
        return MomentumSGD(rate, momentum=0.9, l2=settings.weight_decay)
    rate = Trapezoid(settings.learning_rate, total_steps, min(100, total_steps // 10), total_steps // 2)
    optimizer = FusedAdamW(rate, weight_decay=settings.weight_decay, epsilon=1e-8, global_clipnorm=1.0)
    optimizer.exclude_from_weight_decay(var_names=["bias", "alpha", "beta", "gamma"])
    return optimizer
