import keras
import numpy as np
import pytest

import roboc_keras as rk
from roboc_keras import recipes
from roboc_keras.training import Muon

COLOUR = (32, 32, 3)


def resolved(shape=COLOUR, images=48_000, **choices):
    return recipes.resolve(
        {"dataset": "any", "recipe": "certified"} | choices, shape, recipes.Facts(images=images)
    )


def test_the_bound_weight_grows_with_epsilon_up_to_a_half():
    weights = [resolved(epsilon=steps / 255).bound_weight for steps in (1, 2, 4, 8, 76)]
    assert 0 < weights[0] < weights[1] < weights[2] < weights[3] == weights[4] == 0.5


def test_the_network_alone_picks_its_recipe():
    assert recipes.resolve({"dataset": "any", "model": "certified_cnn"}, COLOUR).recipe == "certified"


def test_a_model_of_the_user_keeps_gentle_settings():
    settings = resolved(model="mine.keras")
    assert (settings.optimizer, settings.learning_rate, settings.width) == ("adamw", 5e-4, None)
    assert settings.bound_weight > 0


def test_another_norm_is_refused():
    with pytest.raises(ValueError, match="is for the norm linf, not l2"):
        resolved(norm="l2")


@pytest.mark.parametrize(
    "shape", [(1, 1, 1), (16, 16, 3), (28, 28, 1), (85, 128, 3), (512, 512, 3), (2, 9000, 1)]
)
def test_the_network_stays_small_and_bounded_at_any_size(shape):
    model = rk.models.certified_cnn(shape, 3, width=32)
    assert model.count_params() < 250_000
    assert rk.bounds.obstacle(model) is None


def test_no_attack_within_the_dead_zone_moves_a_black_and_white_image():
    model = rk.models.certified_cnn((8, 8, 1), 3, width=8, dead_zone=0.3)
    random = np.random.RandomState(0)
    model.layers[-2].kernel.assign(random.randn(*model.layers[-2].kernel.shape))
    images = random.randint(0, 2, (4, 8, 8, 1)).astype(np.float32)

    def logits_at(distance):
        return model(np.abs(images - distance)).numpy()

    np.testing.assert_array_equal(logits_at(0.299), logits_at(0))
    assert (logits_at(0.35) != logits_at(0)).any()


@pytest.mark.parametrize(
    ("dense", "inputs", "orthogonal"), [(True, 1024, True), (True, 64, False), (False, 1024, False)]
)
def test_muon_takes_large_dense_layers_on_request(dense, inputs, orthogonal):
    kernel = keras.Variable(np.zeros((inputs, 4), np.float32))
    gradient = np.random.RandomState(0).randn(inputs, 4).astype(np.float32)
    Muon(1.0, dense=dense).apply([keras.ops.convert_to_tensor(gradient)], [kernel])
    # Adam's first step moves every weight equally far.
    assert (np.ptp(np.abs(kernel.numpy())) > 0.01) == orthogonal


def test_a_short_run_gives_certificates_on_uneven_colour_images(tmp_path):
    random, epsilon = np.random.RandomState(0), 2 / 255
    labels = np.repeat([0, 1, 2], [200, 80, 40])
    images = random.uniform(0, 0.3, (len(labels), 8, 12, 3)) + 0.7 * np.eye(3)[labels][:, None, None]
    np.savez(tmp_path / "hues.npz", x_train=images, y_train=labels, x_test=images[::8], y_test=labels[::8])
    choices = {"recipe": "certified", "epsilon": epsilon, "width": 8, "total_steps": 150, "validations": 1}
    run = rk.runs.Run({"dataset": str(tmp_path / "hues.npz")} | choices, tmp_path / "run")
    model = run.train()
    assert run.trainer.attack.ball.epsilon > epsilon
    assert run.best_row["val_certified_accuracy"] > 0.9
    assert rk.bounds.verify(model, images[::8], labels[::8], rk.Linf(epsilon)).mean() > 0.9
