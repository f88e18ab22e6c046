from pathlib import Path

import numpy as np
import pytest
from scipy import special

import roboc_keras as rk
from roboc_keras.calibration import calibration_error, fit_temperature


def honest(count, classes, seed):
    """Logits, with labels drawn from their own softmax."""
    random = np.random.default_rng(seed)
    logits = 3 * random.normal(size=(count, classes))
    return logits, (logits + random.gumbel(size=logits.shape)).argmax(axis=1)


@pytest.mark.parametrize(("classes", "factor"), [(2, 1e-3), (10, 1), (10, 40), (200, 1e5)])
def test_the_fit_undoes_any_scale(classes, factor):
    logits, labels = honest(5000, classes, seed=0)
    temperature = fit_temperature(factor * logits + 7, labels)
    assert temperature == pytest.approx(factor, rel=0.1)
    fresh, fresh_labels = honest(10_000, classes, seed=1)
    assert calibration_error(factor * fresh, fresh_labels, temperature) < 0.03


@pytest.mark.parametrize("count", [1, 8, 1000])
def test_images_that_are_all_right_buy_no_certainty(count):
    logits = 100 * honest(count, 10, seed=0)[0]
    temperature = fit_temperature(logits, logits.argmax(axis=1))
    assert special.softmax(logits / temperature, 1).max(1).mean() == pytest.approx((count + 1) / (count + 2))


def test_a_useless_classifier_is_unsure():
    logits = honest(50, 4, seed=0)[0]
    assert special.softmax(logits / fit_temperature(logits, logits.argmin(axis=1)), 1).max() < 0.26
    assert fit_temperature(np.zeros((5, 3)), np.zeros(5)) == 1


def test_the_error_is_the_mean_gap_over_bins():
    logits = np.log([[0.9, 0.1], [0.9, 0.1], [0.55, 0.45], [0.45, 0.55]])
    assert calibration_error(logits, [0, 1, 0, 1]) == pytest.approx((0.4 + 0.45) / 2)


@pytest.mark.parametrize(
    ("logits", "labels"), [([[np.nan, 0]], [0]), ([[1, 0]], [0, 1]), (np.ones((0, 2)), [])]
)
def test_bad_logits_are_refused(logits, labels):
    with pytest.raises(ValueError, match="Calibration needs"):
        fit_temperature(logits, labels)


@pytest.mark.skipif(
    not Path("/usr/share/datasets/fashion-mnist").is_dir(), reason="needs Debian's Fashion-MNIST"
)
def test_the_shipped_model_is_calibrated_within_three_points():
    test = rk.data.load("fashion_mnist", splits=("test",)).test
    logits = rk.models.pretrained("fashion_mnist").predict(rk.data.as_pixels(test.images), 250, verbose=0)
    temperature = fit_temperature(logits[:2000], test.labels[:2000])
    assert calibration_error(logits[2000:], test.labels[2000:], temperature) <= 0.03
    assert calibration_error(logits[2000:], test.labels[2000:]) > 0.15
