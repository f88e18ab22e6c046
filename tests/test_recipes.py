import keras
import numpy as np
import pytest

import roboc_keras as rk
from roboc_keras import recipes
from roboc_keras.recipes.schedule import Schedule
from roboc_keras.training import MomentumSGD
from tests.training_support import linear_classifier

GREY, COLOUR = (28, 28, 1), (32, 32, 3)


def resolved(shape=GREY, **choices):
    return recipes.resolve({"dataset": "any", **choices}, shape)


@pytest.mark.parametrize(
    ("shape", "model", "alpha", "epsilon", "steps", "step_size", "epochs", "drops", "decay"),
    [
        (GREY, "small_cnn", 0.3, 0.3, 40, 0.01, 80, (35, 60, 75), 2e-4),
        (COLOUR, "resnet32", 0.15, 8 / 255, 10, 2 / 255, 180, (100, 150, 175), 5e-4),
    ],
)
def test_the_paper_s_recipe(shape, model, alpha, epsilon, steps, step_size, epochs, drops, decay):
    settings = resolved(shape, recipe="paper")
    assert (settings.model, settings.epochs, settings.batch_size, settings.scale) == (model, epochs, 128, 10)
    trainer = recipes.build_trainer(settings, linear_classifier(), total_steps=10 * epochs)
    assert trainer.objective == rk.objectives.Compactness(alpha)
    assert trainer.attack == rk.attacks.PGD(rk.Linf(epsilon), steps, settings.step_size)
    assert settings.step_size == pytest.approx(step_size)
    assert (trainer.ramp_steps, trainer.warm_start) == (0, False)
    assert (trainer.augmentation is not None) == (shape == COLOUR)
    assert not trainer.jit_compile
    optimizer = trainer.optimizer
    assert (type(optimizer), optimizer.momentum, optimizer.l2) == (MomentumSGD, 0.9, decay)
    for number, epoch in enumerate(drops):
        for step, rate in ((10 * epoch - 1, 0.1 / 10**number), (10 * epoch, 0.01 / 10**number)):
            optimizer._iterations.assign(step)
            assert float(optimizer.learning_rate) == pytest.approx(rate)


def test_bounds_are_used_only_where_they_help():
    assert resolved().bound_weight > 0
    assert resolved(model="small_cnn").bound_weight > 0
    for settings in (resolved(COLOUR), resolved(norm="l2"), resolved(norm="l1"), resolved(method="pgd_at")):
        assert (settings.bound_weight, settings.adaptive) == (0, True)
    assert resolved(method="pgd_at", bound_weight=0.5).bound_weight == 0.5


@pytest.mark.parametrize(("total_steps", "ramp_steps"), [(100, 150), (10_000, 2000)])
def test_a_short_run_keeps_a_gentle_ramp(total_steps, ramp_steps):
    assert recipes.build_trainer(resolved(), linear_classifier(), total_steps).ramp_steps == ramp_steps


@pytest.mark.parametrize(
    ("choices", "message"),
    [
        ({"epsilon": 8}, "8/255"),
        ({"method": "best"}, "orthogonal"),
        ({"learning_rate": 0}, "above 0"),
        ({"minutes": 3, "epochs": 2}, "Give one of them"),
        ({"preprocess": (0, 255)}, "model of your own"),
        ({"width": 64}, "wide_cnn"),
        ({"epochs": 2.5}, "epochs"),
        ({"epoch": 3}, "no setting `epoch`"),
    ],
)
def test_wrong_choices_are_named(choices, message):
    with pytest.raises(ValueError, match=message):
        resolved(**choices)


def layers_of(model, kind):
    return [layer for layer in model.layers if isinstance(layer, kind)]


def test_small_cnn_is_the_paper_s():
    model = rk.models.small_cnn(GREY, classes=10)
    shapes = [tuple(weight.shape) for weight in model.weights if weight.name == "kernel"]
    convolutions = [(3, 3, 1, 32), (3, 3, 32, 32), (3, 3, 32, 64), (3, 3, 64, 64)]
    assert shapes == [*convolutions, (1024, 200), (200, 256), (256, 10)]
    slopes = [layer.alpha.numpy().ravel().tolist() for layer in layers_of(model, keras.layers.PReLU)]
    assert slopes == [[0.25]] * 6
    assert [layer.rate for layer in layers_of(model, keras.layers.Dropout)] == [0.5]


@pytest.mark.parametrize("depth", [8, 32])
def test_resnet_is_the_paper_s(depth):
    model = rk.models.resnet32((20, 24, 3), classes=100, depth=depth)
    kernels = [layer.kernel_size for layer in layers_of(model, keras.layers.Conv2D)]
    assert (kernels.count((3, 3)), kernels.count((1, 1))) == (depth - 1, 2)
    norms = layers_of(model, keras.layers.BatchNormalization)
    assert [(layer.momentum, layer.epsilon) for layer in norms] == [(0.9, 1e-5)] * (depth - 1)
    assert {layer.alpha.numpy().size for layer in layers_of(model, keras.layers.PReLU)} == {1}
    assert model.layers[-1].kernel.shape == (64, 100)
    mean_image = np.broadcast_to(np.float32([0.4914, 0.4824, 0.4467]), (1, 20, 24, 3))
    np.testing.assert_allclose(model.layers[1](mean_image), 0, atol=1e-6)


def test_impossible_networks_are_refused():
    with pytest.raises(ValueError, match=r"6n \+ 2"):
        rk.models.resnet32(COLOUR, depth=33)
    with pytest.raises(ValueError, match="at least 16"):
        rk.models.small_cnn((8, 8, 1))


@pytest.mark.parametrize(
    ("choices", "shape", "expected"),
    [
        ({}, COLOUR, ("wide_cnn", "muon", 1, False)),
        ({}, (64, 64, 1), ("wide_cnn", "muon", 1, False)),
        ({}, GREY, ("strided_cnn", "adamw", 1, False)),
        ({"method": "pgd_at"}, GREY, ("strided_cnn", "adamw", 2, True)),
        ({"model": "resnet32"}, COLOUR, ("resnet32", "adamw", 1, True)),
        ({"model": "mine.keras"}, COLOUR, ("mine.keras", "adamw", 2, False)),
        ({"bound_weight": 0.3}, COLOUR, ("strided_cnn", "adamw", 1, False)),
        ({"norm": "l2"}, GREY, ("strided_cnn", "adamw", 7, False)),
        ({"norm": "l2", "steps": 2}, GREY, ("strided_cnn", "adamw", 2, False)),
    ],
)
def test_the_recipe_follows_the_images_and_the_model(choices, shape, expected):
    settings = resolved(shape, **choices)
    assert (settings.model, settings.optimizer, settings.steps, settings.warm_start) == expected


def test_resnet32_keeps_the_settings_tuned_for_it():
    settings = resolved(COLOUR, model="resnet32")
    assert (settings.relu, settings.learning_rate, settings.epochs, settings.alpha) == (True, 0.015, 30, 0.15)


def test_a_store_that_would_not_fit_is_recorded_as_a_cold_attack():
    facts = recipes.Facts(images=10**6)
    settings = recipes.resolve({"dataset": "any", "model": "resnet8"}, COLOUR, facts)
    assert (settings.warm_start, settings.steps) == (False, 7)


def test_chosen_attack_steps_give_plain_pgd():
    default, chosen = resolved(COLOUR), resolved(COLOUR, steps=10)
    assert (default.noise > 0, default.random_start, default.step_size) == (True, False, 8 / 255)
    assert (chosen.noise, chosen.random_start, chosen.step_size) == (0, True, 2 / 255)


def test_the_schedule_fits_any_number_of_images():
    seen = []
    for images in (180, 1000, 3000, 20_000, 48_000, 10**6):
        settings = recipes.resolve({"dataset": "any"}, COLOUR, recipes.Facts(images=images))
        schedule = Schedule(settings, images)
        assert schedule.total_steps >= 500
        assert 4 <= schedule.total_steps / schedule.validation_interval <= 24
        seen.append(schedule.examples_after(schedule.total_steps))
    assert seen == sorted(seen)
    assert seen[-1] < 5 * 10**6


def test_the_name_of_a_folder_does_not_decide_augmentation():
    facts = recipes.Facts(safe_moves=lambda wanted: rk.training.ShiftAndFlip(1, flip=False))
    for name in ("cifar_arrows", "arrows"):
        settings = recipes.resolve({"dataset": name}, COLOUR, facts)
        assert (settings.augment, settings.shift, settings.mirror) == (True, 1, False)
    forced = recipes.resolve({"dataset": "arrows", "augment": True}, COLOUR, facts)
    assert (forced.shift, forced.mirror) == (4, True)


@pytest.mark.parametrize("shape", [(16, 16, 3), (28, 28, 1), (85, 128, 3), (224, 224, 3), (512, 512, 1)])
def test_wide_cnn_reduces_any_image_to_a_small_map(shape):
    model = rk.models.wide_cnn(shape, classes=1000, width=32)
    height, width, _ = layers_of(model, keras.layers.Add)[0].output.shape[1:]
    assert 14**2 <= height * width < 28**2
    centers = model.layers[-1].kernel.numpy()
    np.testing.assert_allclose(centers.T @ centers, 100 * np.eye(1000), atol=1e-3)


def test_our_networks_are_the_same_under_a_global_channels_first():
    keras.config.set_image_data_format("channels_first")
    try:
        for build in (rk.models.wide_cnn, rk.models.strided_cnn, rk.models.small_cnn):
            assert layers_of(build((20, 24, 3)), keras.layers.Conv2D)[0].kernel.shape[2] == 3
    finally:
        keras.config.set_image_data_format("channels_last")


def test_the_relu_resnet_has_features_of_either_sign():
    model = rk.models.resnet32((8, 8, 3), depth=8, relu=True)
    features = rk.encoder(model)(np.random.default_rng(0).random((2, 8, 8, 3))).numpy()
    assert features.min() < 0 < features.max()
    assert not any(isinstance(layer, keras.layers.PReLU) for layer in model.layers)
