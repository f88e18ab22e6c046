from dataclasses import dataclass

import keras
import numpy as np
import pytest
import tensorflow as tf

import roboc_keras as rk
from roboc_keras import recipes
from tests.training_support import SHAPE, assert_same_weights, examples, linear_classifier, mirrored

EPSILON, RATE = 0.1, 0.1


def log_softmax(z):
    return z - np.log(np.exp(z).sum())


def cross_entropy(z, label):
    return -log_softmax(z)[label]


def divergence(clean, z):
    return np.exp(log_softmax(clean)) @ (log_softmax(clean) - log_softmax(z))


def numeric_gradient(function, at):
    nudges = 1e-6 * np.eye(at.size).reshape(-1, *at.shape)
    return np.reshape([(function(at + d) - function(at - d)) / 2e-6 for d in nudges], at.shape)


def distance(features, centers, label):
    return np.mean((features - centers[:, label]) ** 2)


# What the attack climbs and what training descends, given clean features f, attacked ones g and the head w.
def climbs_ce(f, g, w, y):
    return cross_entropy(g @ w, y)


BY_HAND = {
    "standard": (climbs_ce, lambda f, g, w, y: cross_entropy(f @ w, y)),
    "fgsm_at": (climbs_ce, climbs_ce),
    "pgd_at": (climbs_ce, climbs_ce),
    "alp": (
        climbs_ce,
        lambda f, g, w, y: (
            (cross_entropy(f @ w, y) + cross_entropy(g @ w, y)) / 2 + 0.5 * np.mean((f @ w - g @ w) ** 2)
        ),
    ),
    "trades": (
        lambda f, g, w, y: divergence(f @ w, g @ w),
        lambda f, g, w, y: cross_entropy(f @ w, y) + 6 * divergence(f @ w, g @ w),
    ),
    "mmc": (
        lambda f, g, w, y: distance(g, w, y),
        lambda f, g, w, y: 0.15 * distance(f, w, y) + 0.85 * distance(g, w, y),
    ),
}


PLAIN = {"model": "resnet8"}  # The recipe with no noise, and no term beside the method's own.


def assembled(method, **choices):
    settings = recipes.resolve(
        {"dataset": "any", "method": method, "augment": False} | PLAIN | choices, SHAPE
    )
    keras.utils.set_random_seed(0)
    classifier = linear_classifier(head=recipes.METHODS[method].head(3, 2.0, class_names=None))
    return recipes.build_trainer(settings, classifier, total_steps=100)


@pytest.fixture
def fixed_start(monkeypatch):
    """Every random start is the image made a little darker, which a reference can follow."""
    monkeypatch.setattr(rk.Linf, "random_start", lambda self, images, seed: 0.95 * images)


@pytest.mark.parametrize("method", BY_HAND)
def test_one_update_matches_one_worked_by_hand(method, fixed_start):
    steps = {} if method == "fgsm_at" else {"steps": 2, "step_size": 0.06}
    trainer = assembled(method, recipe="paper", epsilon=EPSILON, weight_decay=0.0, **steps)
    kernel, bias, head = (w.astype(np.float64) for w in trainer.classifier.get_weights()[:3])
    images, labels = examples(5)
    climbed, descended = BY_HAND[method]

    def attacked(x, y):
        at, lengths = (x, [EPSILON]) if method == "fgsm_at" else (0.95 * x, [0.06, 0.06])
        for length in lengths:
            uphill = numeric_gradient(lambda v: climbed(x @ kernel + bias, v @ kernel + bias, head, y), at)
            at = np.clip(np.clip(at + length * np.sign(uphill), x - EPSILON, x + EPSILON), 0, 1)
        return at

    rows = [(x, attacked(x, y), y) for x, y in zip(images.reshape(5, -1).astype(float), labels, strict=True)]

    def loss(kernel, head):
        return np.mean([descended(x @ kernel + bias, a @ kernel + bias, head, y) for x, a, y in rows])

    history = trainer.fit(images, labels, batch_size=5, verbose=0).history
    after = trainer.classifier.get_weights()
    head_step = 0 if method == "mmc" else RATE * numeric_gradient(lambda w: loss(kernel, w), head)
    assert history["loss"] == [pytest.approx(loss(kernel, head), rel=1e-5)]
    np.testing.assert_allclose(
        after[0], kernel - RATE * numeric_gradient(lambda k: loss(k, head), kernel), atol=1e-5
    )
    np.testing.assert_allclose(after[2], head - head_step, atol=1e-5)


@pytest.mark.parametrize(
    ("method", "choices"),
    [
        ("standard", {"norm": "l2"}),
        ("fgsm_at", {"norm": "l2"}),
        ("pgd_at", {"norm": "l1"}),
        ("alp", {"norm": "l1"}),
        ("alp", {"bound_weight": 0.3}),
        ("trades", {"norm": "l2", "beta": 1.0}),
        ("trades", {"bound_weight": 0.3}),
        ("mmc", {"norm": "l1"}),
    ],
)
def test_the_fast_recipe_lowers_the_loss_in_any_norm(method, choices):
    trainer = assembled(method, epsilon=0.05, ramp=0.0, learning_rate=0.03, **choices)
    losses = trainer.fit(*examples(12), batch_size=12, epochs=30, verbose=0).history["loss"]
    assert np.mean(losses[-5:]) < 0.8 * np.mean(losses[:5])


@pytest.mark.parametrize("method", BY_HAND)
def test_two_replicas_give_the_update_of_one(method, fixed_start):
    def trained(strategy):
        with strategy.scope():
            trainer = assembled(method, recipe="paper", epsilon=EPSILON)
        trainer.fit(*examples(5), batch_size=4, shuffle=False, verbose=0)
        return trainer.classifier

    assert_same_weights(trained(tf.distribute.get_strategy()), trained(mirrored(2)))


@pytest.mark.parametrize("method", BY_HAND)
def test_a_baseline_has_no_bound_term_unless_asked(method):
    def bound_weight(**choices):
        return recipes.resolve({"dataset": "mnist", "method": method} | choices, (28, 28, 1)).bound_weight

    assert (bound_weight(), bound_weight(bound_weight=0.2)) == (0, 0.2)


@pytest.mark.parametrize("method", ["alp", "trades"])
def test_pairing_shows_batch_norm_the_clean_images_once(method):
    settings = recipes.resolve({"dataset": "any", "method": method, "epsilon": 0.0, "augment": False}, SHAPE)
    norm = keras.layers.BatchNormalization(momentum=0.5)
    classifier = linear_classifier(norm, head=keras.layers.Dense(3))
    images, labels = examples(8)
    mean = np.mean(images.reshape(8, -1) @ classifier.get_weights()[0], axis=0)
    recipes.build_trainer(settings, classifier, 100).fit(images, labels, batch_size=8, verbose=0)
    np.testing.assert_allclose(norm.moving_mean, (1 - 0.5**2) * mean, atol=1e-5)


@pytest.mark.parametrize(("method", "weight"), [("trades", "alpha"), ("alp", "alpha"), ("mmc", "beta")])
def test_a_weight_that_the_method_lacks_is_refused(method, weight):
    with pytest.raises(ValueError, match=f"{method} has no `{weight}`"):
        assembled(method, **{weight: 0.5})


def test_a_bad_beta_is_refused():
    with pytest.raises(ValueError, match="beta"):
        rk.objectives.Trades(beta=float("nan"))


def test_mmc_gives_a_users_model_its_own_head_and_keeps_the_predictions(tmp_path):
    model, (images, labels) = linear_classifier(head=keras.layers.Dense(3)), examples(20)
    model.save(tmp_path / "mine.keras")
    dataset = rk.data.Dataset("any", rk.data.Split(images, labels), None, None, 3, None)
    choices = {"dataset": "any", "method": "mmc", "model": str(tmp_path / "mine.keras")}
    classifier = recipes.build_classifier(recipes.resolve(choices, SHAPE), dataset)
    assert type(classifier.layers[-1]) is rk.layers.MaxMahalanobisDense
    np.testing.assert_allclose(tf.nn.softmax(classifier(images)), tf.nn.softmax(model(images)), atol=1e-5)


def test_a_method_of_ones_own_needs_only_an_objective(monkeypatch):
    @dataclass(frozen=True)
    class Mine(rk.objectives.Objective):
        beta: float = 0.0

    monkeypatch.setitem(recipes.METHODS, "mine", recipes.Method(Mine))
    assert assembled("mine", beta=2.0).objective == Mine(beta=2.0, natural_share=0.25)
