"""What people do with a verdict: gate a release, compare two models, and give the proofs more time."""

import csv
import dataclasses
import itertools
from pathlib import Path

import keras
import numpy as np
import pytest
from scipy import stats

import roboc_keras as rk
from roboc_keras import provenance
from roboc_keras.evaluation import nearest, stages, uncertainty
from roboc_keras.layers import NamedDense
from tests.evaluation.support import KERNEL, SHAPE, Shift, examples, linear, truly_robust
from tests.evaluation.test_script import put_photos

IMAGES, LABELS = examples()
FLAGS = ("--model=m.keras", "--dataset=data.npz", "--epsilon=0.02", "--output_dir=out")


def test_a_model_below_the_minimum_fails_with_its_report_written_or_reused(command):
    linear().save("m.keras")
    assert "below --min_robust_accuracy=0.91" in command(*FLAGS, "--min_robust_accuracy=0.91")
    assert command.status == 3 and rk.Report.load("out").robust_accuracy == 0.9
    assert "already" in command(*FLAGS, "--min_robust_accuracy=0.9") and command.status == 0
    command(*FLAGS, "--min_robust_accuracy=0.95")
    assert command.status == 3


def named(order, *before, shape=SHAPE):
    head = NamedDense(3, class_names=[str(label) for label in order], use_bias=False)
    model = keras.Sequential([keras.Input(shape), *before, keras.layers.Flatten(), head])
    head.set_weights([KERNEL[:, order]])
    return model


def test_models_of_another_size_and_class_order_are_compared_on_images_that_neither_trained_on(command):
    put_photos("photos")
    named([0, 1, 2]).save("m.keras")
    other = named([2, 0, 1], keras.layers.AveragePooling2D(2), shape=(12, 10, 1))
    provenance.attach(other, provenance.Provenance(sketch=(dataset := rk.data.load("photos")).sketch))
    other.save("other.keras")
    flags = ("--model=m.keras", "--compare=other.keras", "--dataset=photos", "--norm=l2", "--epsilon=0.05")
    assert "Paired 95% interval" in command(*flags, "--output_dir=out")
    report, compared = rk.Report.load("out"), rk.Report.load("out/compared")
    assert report.files.tolist() == compared.files.tolist() == list(dataset.test.files)
    assert report.names_of(report.labels) == compared.names_of(compared.labels)
    assert compared.adversarial.shape[1:] == (12, 10, 1) and report.split == "held-back tenth"
    assert report.comparison.epsilon == compared.epsilon == 0.1
    assert report.comparison.differences[0].other_accuracy == compared.clean_accuracy
    assert "other.keras" in Path("out/report.html").read_text(encoding="utf-8")
    with Path("out/examples.csv").open(newline="") as file:
        assert all(Path("photos", row["file"]).parent.name == row["label"] for row in csv.DictReader(file))
    assert "already" in command(*flags, "--output_dir=out")
    assert "--compare differs" in command(*flags[:1], *flags[2:], "--output_dir=out")


def test_an_error_of_the_other_model_names_its_own_flag(command):
    linear().save("m.keras")
    linear(keras.layers.Rescaling(1, -10), keras.layers.ReLU()).save("bytes.keras")
    assert (
        "--compare_preprocess=0,255" in command(*FLAGS, "--compare=bytes.keras") and not Path("out").exists()
    )
    command(*FLAGS, "--compare=bytes.keras", "--compare_preprocess=0,255")
    clean = rk.Report.load("out").comparison.differences[0]
    assert (clean.other_accuracy, clean.wins, clean.losses) == (0.9, 0, 0) and clean.low < 0 < clean.high


def test_a_comparison_counts_the_examples_on_which_the_models_differ(bounded):
    small, large = rk.Linf(0.01), rk.Linf(0.03)
    first, second = (rk.evaluate(bounded, IMAGES, LABELS, b, attacks=Shift(b)) for b in (small, large))
    certified = first.compared_with(second).comparison.differences[2]
    lost = truly_robust(IMAGES, LABELS, small) & ~truly_robust(IMAGES, LABELS, large)
    assert (certified.wins, certified.losses) == (lost.sum(), 0) and certified.low > 0
    with pytest.raises(ValueError, match="same examples"):
        first.compared_with(dataclasses.replace(second, labels=LABELS[::-1]))


@pytest.mark.parametrize(("win", "loss"), [(0.02, 0.0), (0.05, 0.05), (0.3, 0.1), (0.1, 0.6)])
def test_the_paired_interval_covers_the_true_difference(win, loss):
    count, chances = 40, [win, loss, 1 - win - loss]
    outcomes = [
        (a, b, count - a - b) for a, b in itertools.product(range(count + 1), repeat=2) if a + b <= count
    ]
    low, high = np.array([uncertainty.paired_interval(a, b, count) for a, b, _ in outcomes]).T
    coverage = stats.multinomial.pmf(outcomes, count, chances) @ ((low <= win - loss) & (win - loss <= high))
    assert coverage >= 0.94 and (coverage <= 0.97 or win + loss < 0.2)


@dataclasses.dataclass(frozen=True)
class Solver:
    """Stands in for branching on the linear model. With little time it decides only class 0."""

    seconds: float
    name, budget, needs_gradients, after_attacks = "branching", "a while", False, np.inf

    def __call__(self, model, chunk):
        images, labels, ball = chunk.images, chunk.labels, chunk.ball
        tried = (labels == 0) | (self.seconds > 1)
        slopes = KERNEL.T[None] - KERNEL.T[labels][:, None]
        margins = np.einsum("ncp,np->nc", slopes, images.reshape(len(images), -1))
        margins += ball.epsilon * np.abs(slopes).sum(axis=2) - 1e9 * np.eye(3)[labels]
        worst = np.sign(slopes[np.arange(len(labels)), margins.argmax(axis=1)]) * tried[:, None]
        return stages.Outcome(
            tried & (margins.max(axis=1) < 0), images + ball.epsilon * worst.reshape(images.shape)
        )


def test_a_longer_budget_carries_on_in_the_same_folder_without_attacking_again(command, monkeypatch):
    monkeypatch.setattr(stages, "proofs", lambda seconds: (Solver(seconds),) if seconds else ())
    (model := linear()).save("m.keras")
    assert "exact" not in command(*FLAGS)
    monkeypatch.setattr(Shift, "perturb", None)
    said = command(*FLAGS, "--prove=1")
    assert "exact" not in said and "again with --prove" in said
    assert "exact" in command(*FLAGS, "--prove=5") and "already" in command(*FLAGS, "--prove=2")
    report, truth = rk.Report.load("out"), truly_robust(IMAGES, LABELS, rk.Linf(0.02))
    np.testing.assert_array_equal(report.verdicts == "proved", truth)
    np.testing.assert_array_equal(np.argmax(model(report.adversarial), 1) == LABELS, truth)
    assert report.exact and report.stages[-1].robust_accuracy == pytest.approx(truth.mean())
    assert sum(stage.proved for stage in report.stages) == truth.sum()
    decided = report.verdicts != "wrong"
    np.testing.assert_array_equal(report.decided_by[decided], np.where(LABELS == 0, 1, 2)[decided])
    assert "adversarial image" in Path("out/report.html").read_text(encoding="utf-8")


def test_longer_proofs_keep_the_radii_in_step_with_the_verdicts(command, monkeypatch):
    monkeypatch.setattr(stages, "proofs", lambda seconds: (Solver(seconds),) if seconds else ())
    monkeypatch.setattr(nearest, "DESCENTS", ())
    linear().save("m.keras")
    command(*FLAGS, "--radii")
    assert "Resuming" in command(*FLAGS, "--radii", "--prove=5")
    report = rk.Report.load("out")
    np.testing.assert_array_equal(report.proved_radii >= 0.02, report.verdicts == "proved")
    np.testing.assert_array_equal(report.broken_radii > 0.02, report.verdicts == "proved")
    assert report.stages[-1].broken > 0
