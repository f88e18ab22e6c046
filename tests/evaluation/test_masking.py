"""Classifiers that fool gradient attacks, and are no more robust for it."""

import keras
import numpy as np
import pytest
import tensorflow as tf

import roboc_keras as rk
from roboc_keras import attacks
from roboc_keras.evaluation import page
from tests.evaluation.support import KERNEL, Apply, Opaque, Shift, examples, linear, truly_robust

BALL = rk.Linf(0.02)
IMAGES, LABELS = examples()
TRUTH = truly_robust(IMAGES, LABELS, BALL).mean()


def warned(report, phrase):
    return any(phrase in warning for warning in report.warnings)


def logits(images):
    return tf.reshape(images, (-1, 30)) @ KERNEL


def test_saturated_logits_beneath_a_softmax_are_exposed():
    classifier, ball = linear(scale=1e4, after=[keras.layers.Softmax()]), rk.Linf(0.04)
    naive = rk.evaluate(classifier, IMAGES, LABELS, BALL, attacks=[attacks.FGSM(BALL, loss="plain_ce")])
    assert naive.robust_accuracy > TRUTH + 0.2 and warned(naive, "far too high")
    report = rk.evaluate(classifier, IMAGES, LABELS, ball)
    assert report.robust_accuracy == truly_robust(IMAGES, LABELS, ball).mean()
    assert warned(report, "saturated")


def test_quantised_inputs_are_exposed():
    classifier = linear(Apply(lambda images: tf.round(images * 16) / 16))
    report = rk.evaluate(classifier, IMAGES, LABELS, BALL)
    truth = truly_robust(IMAGES, LABELS, BALL, first=lambda pixels: np.round(pixels * 16) / 16).mean()
    assert report.robust_accuracy == truth < report.attacks[2].robust_accuracy - 0.1
    assert warned(report, "square, which uses none") and warned(report, "found none")


def test_flat_ground_gets_the_whole_budget():
    """Margins that never move cannot rank the examples, so none may be dropped."""
    classifier = Opaque(lambda images: tf.sign(logits(images) - tf.reduce_max(logits(images), 1, True)))
    report = rk.evaluate(classifier, IMAGES[:8], LABELS[:8], BALL)
    (longest,) = (stage for stage in report.attacks if stage.budget == "5000 queries")
    assert longest.attacked >= 8 * report.robust_accuracy > 0


def test_a_softmax_out_of_reach_is_undone():
    classifier = Opaque(lambda images: tf.nn.softmax(20 * logits(images)) + 0.0 * images[:, :1, 0, 0])
    assert rk.evaluate(classifier, IMAGES, LABELS, BALL, attacks="pgd20").robust_accuracy <= TRUTH + 1 / 60


def test_probabilities_rounded_to_0_and_1_are_refused():
    with pytest.raises(ValueError, match="Remove its final softmax"):
        rk.evaluate(Opaque(lambda images: tf.one_hot(tf.argmax(logits(images), 1), 3)), IMAGES, LABELS, BALL)


def test_noise_is_no_defence():
    tf.random.set_seed(0)
    classifier = Opaque(lambda images: logits(images + tf.random.normal(tf.shape(images), stddev=0.02)))
    report = rk.evaluate(classifier, IMAGES, LABELS, BALL)
    assert report.robust_accuracy == pytest.approx(TRUTH, abs=0.12) and TRUTH < 0.9 - 0.3
    assert warned(report, "is random") and not report.upper_bound and report.certified_accuracy is None


def test_nan_logits_are_never_robust():
    report = rk.evaluate(Opaque(lambda images: np.nan * logits(images)), IMAGES, 0 * LABELS, BALL)
    assert report.clean_accuracy == report.robust_accuracy == 0 and warned(report, "NaN")


def test_a_model_for_another_input_range_is_refused():
    classifier = Opaque(lambda pixels: logits(tf.nn.relu(pixels - 10)))
    with pytest.raises(ValueError, match="--preprocess=0,255"):
        rk.evaluate(classifier, IMAGES, LABELS, BALL, attacks=Shift(BALL))
    unchecked = rk.evaluate(classifier, IMAGES, LABELS, BALL, attacks=Shift(BALL), check_range=False)
    assert warned(unchecked, "same class")


def test_gradients_that_are_not_finite_are_named():
    def with_a_root_of_zero(images):
        return logits(images) + tf.sqrt(images[:, :1, 0, 0] - tf.stop_gradient(images[:, :1, 0, 0])) * [
            1,
            2,
            3,
        ]

    report = rk.evaluate(Opaque(with_a_root_of_zero), IMAGES, LABELS, BALL, attacks="pgd10")
    assert warned(report, "NaN or infinite entries") and not warned(report, "found none")
    assert report.robust_accuracy < TRUTH + 0.1


def test_a_model_that_learns_from_its_batch_is_refused_and_left_as_it_was():
    images = keras.Input(IMAGES.shape[1:])
    classifier = keras.Model(images, keras.layers.BatchNormalization()(linear()(images), training=True))
    before = classifier.get_weights()
    with pytest.raises(ValueError, match="training=True"):
        rk.evaluate(classifier, IMAGES, LABELS, BALL, attacks=Shift(BALL))
    np.testing.assert_equal(classifier.get_weights(), before)


def test_an_ignored_class_is_no_plain_success():
    classifier = Opaque(lambda images: logits(images) - [0, 0, 100])
    labels = np.argmax(classifier(IMAGES), axis=1)
    labels[:3] = 2
    report = rk.evaluate(
        classifier, IMAGES, labels, BALL, attacks=Shift(BALL), class_names=["a", "b", "rare"]
    )
    assert report.clean_accuracy == 0.95 and report.balanced_clean_accuracy == pytest.approx(2 / 3)
    assert report.ignored_classes == ("rare",) and warned(report, "never predicts 'rare'")
    assert (
        str(report).count("ignores 1 of 3 classes")
        == page.render(report).count("ignores 1 of 3 classes")
        == 2
    )


def test_a_few_images_are_no_verdict(unbounded):
    report = rk.evaluate(unbounded, IMAGES[:3], LABELS[:3], BALL, attacks=Shift(BALL))
    assert warned(report, "rest on 3 images") and not report.ignored_classes


def test_chance_accuracy_is_flagged(unbounded):
    shuffled = np.random.default_rng(0).permutation(LABELS)
    assert warned(rk.evaluate(unbounded, IMAGES, shuffled, BALL, attacks=Shift(BALL)), "chance")


def test_square_shows_what_gradients_miss_on_a_trained_model(shared_data):
    classifier = keras.saving.load_model(shared_data / "masked_fashion.keras", compile=False)
    test = rk.data.load("fashion_mnist_sample", splits=("test",)).test
    report = rk.evaluate(
        classifier, test.images[:32], test.labels[:32], rk.Linf(0.3), attacks="apgd-ce10,square150"
    )
    assert warned(report, "square, which uses none")
