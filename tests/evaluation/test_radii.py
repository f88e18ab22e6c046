import csv

import keras
import numpy as np
import pytest
import tensorflow as tf

import roboc_keras as rk
from roboc_keras.evaluation import nearest, summary
from tests.evaluation.support import KERNEL, Apply, Shift, examples, linear

IMAGES, LABELS = examples(30)


def true_radii(norm):
    """The distance to the nearest boundary of the linear model, where [0, 1] is not in the way."""
    logits = IMAGES.reshape(len(IMAGES), -1).astype(np.float64) @ KERNEL
    dual = {"linf": 1, "l2": 2, "l1": np.inf}[norm]
    distances = [
        min(
            (row[label] - row[rival]) / np.linalg.norm(KERNEL[:, label] - KERNEL[:, rival], dual)
            for rival in {0, 1, 2} - {label}
        )
        for row, label in zip(logits, LABELS, strict=True)
    ]
    return np.maximum(distances, 0)


@pytest.mark.parametrize("ball", [rk.Linf(0.02), rk.L2(0.1), rk.L1(0.1), rk.Linf(0)], ids=repr)
def test_the_radii_enclose_the_true_distance_closely(bounded, ball):
    report = rk.evaluate(bounded, IMAGES, LABELS, ball, attacks=Shift(ball), radii=True)
    truth = true_radii(ball.name)
    near = truth < 0.25
    assert (report.proved_radii <= report.broken_radii).all()
    assert (report.proved_radii[near] <= truth[near]).all() and (truth > 0)[near].sum() > 3
    np.testing.assert_allclose(report.broken_radii[near], truth[near], rtol=0.02)
    assert (report.broken_radii >= truth * (1 - 1e-4)).all()
    np.testing.assert_allclose(report.proved_radii[near], truth[near], rtol=0.04, atol=1e-4)


def test_the_curves_pass_through_the_headline_which_takes_the_breaks_that_the_search_found(bounded, tmp_path):
    ball = rk.Linf(0.02)
    report = rk.evaluate(bounded, IMAGES, LABELS, ball, attacks=Shift(ball), radii=True)
    assert report.robust_accuracy == np.mean(true_radii("linf") > 0.02) < report.clean_accuracy
    assert np.mean(np.argmax(bounded(report.adversarial), 1) == LABELS) == report.robust_accuracy
    (point,) = (point for point in summary.curve(report) if point.epsilon == 0.02)
    assert point.robust_accuracy == report.robust_accuracy
    assert point.certified_accuracy == report.certified_accuracy
    report.save(tmp_path)
    with (tmp_path / "examples.csv").open(newline="") as file:
        rows = list(csv.DictReader(file))
    assert [float(row["broken_radius"]) for row in rows] == report.broken_radii.tolist()
    assert {row["stage"] for row in rows if row["verdict"] == "broken"} == {"radii"}
    np.testing.assert_array_equal(rk.Report.load(tmp_path).proved_radii, report.proved_radii)


def test_the_search_crosses_a_region_without_gradients():
    """Each pixel of a black image is ignored up to 0.32, and the boundary lies just beyond."""
    model = linear(keras.layers.Rescaling(1, -0.32), keras.layers.ReLU(), after=[keras.layers.Dense(3)])
    model.layers[-1].set_weights([np.eye(3), np.array([0.1, 0, -1e3])])
    black, ball = np.zeros_like(IMAGES[:8]), rk.Linf(0.3)
    report = rk.evaluate(model, black, [0] * 8, ball, attacks=Shift(ball), radii=True, check_range=False)
    truth = 0.32 + 0.1 / np.maximum(KERNEL[:, 1] - KERNEL[:, 0], 0).sum()
    assert np.median(report.broken_radii) == pytest.approx(truth, rel=0.03)


def test_square_finds_the_radii_of_a_model_without_gradients(monkeypatch):
    monkeypatch.setattr(nearest, "QUERIES", 100)
    ball, truth = rk.Linf(0.02), true_radii("linf")
    model = rk.adapt(lambda images: images.reshape(len(images), -1) @ KERNEL, IMAGES.shape[1:])
    report = rk.evaluate(model, IMAGES[:12], LABELS[:12], ball, attacks="square200", radii=True)
    ratios = (report.broken_radii / np.where(truth, truth, np.nan)[:12])[truth[:12] > 0]
    assert report.proved_radii is None and ratios.min() > 0.9999 and np.median(ratios) < 1.3


def test_an_example_that_nothing_breaks_has_an_infinite_radius(tmp_path):
    constant, ball = linear(scale=0), rk.Linf(0.02)
    constant.layers[-1].kernel.assign_add(np.ones_like(KERNEL) * np.float32([1, 0, 0]))
    constant.add(Apply(lambda logits: logits + np.float32([1, 0, 0])))
    report = rk.evaluate(constant, IMAGES, LABELS, ball, attacks=Shift(ball), radii=True, check_range=False)
    report.save(tmp_path)
    np.testing.assert_array_equal(rk.Report.load(tmp_path).broken_radii, np.where(LABELS == 0, np.inf, 0))
    assert "Infinity" not in (tmp_path / "report.json").read_text()


def test_a_stopped_search_is_not_repeated(bounded, tmp_path, monkeypatch):
    ball = rk.Linf(0.02)
    options = {"attacks": Shift(ball), "radii": True, "checkpoint_dir": tmp_path}
    first = rk.evaluate(bounded, IMAGES, LABELS, ball, **options)
    monkeypatch.setattr(nearest.Search, "descend", None)
    again = rk.evaluate(bounded, IMAGES, LABELS, ball, **options)
    np.testing.assert_array_equal(again.broken_radii, first.broken_radii)
    np.testing.assert_array_equal(again.proved_radii, first.proved_radii)


def test_a_random_classifier_is_refused():
    noisy = linear(Apply(lambda images: images + tf.random.normal(tf.shape(images), stddev=0.05)))
    with pytest.raises(ValueError, match="random classifier has no radii"):
        rk.evaluate(noisy, IMAGES, LABELS, rk.Linf(0.02), radii=True, check_range=False)
