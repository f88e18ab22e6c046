import keras
import numpy as np
import pytest

import roboc_keras as rk
from roboc_keras import recipes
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
    [({"epsilon": 8}, "8/255"), ({"method": "best"}, "orthogonal"), ({"learning_rate": 0}, "above 0")],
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
    ("choices", "relu", "rate"),
    [({}, True, 0.015), ({"model": "mine.keras"}, False, 0.005), ({"recipe": "paper"}, False, 0.1)],
)
def test_only_our_resnets_get_the_settings_tuned_for_them(choices, relu, rate):
    settings = recipes.resolve({"dataset": "cifar10", **choices}, (32, 32, 3))
    assert (settings.relu, settings.learning_rate) == (relu, rate)


def test_the_relu_resnet_has_features_of_either_sign():
    model = rk.models.resnet32((8, 8, 3), depth=8, relu=True)
    features = rk.encoder(model)(np.random.default_rng(0).random((2, 8, 8, 3))).numpy()
    assert features.min() < 0 < features.max()
    assert not any(isinstance(layer, keras.layers.PReLU) for layer in model.layers)
