"""Models, data and attacks that are not Keras models, arrays of images and `Attack` objects."""

import dataclasses
import functools
import json
from pathlib import Path

import keras
import numpy as np
import pytest
import tensorflow as tf

import roboc_keras as rk
from roboc_keras import attacks
from roboc_keras.evaluation import adaptive, autoattack, page, paper
from tests.evaluation.support import KERNEL, Shift, examples, linear, truly_robust

BALL = rk.Linf(0.02)
IMAGES, LABELS = examples()
ROBUST = truly_robust(IMAGES, LABELS, BALL)


def scores(images):
    return images.reshape(len(images), -1) @ KERNEL


@pytest.fixture(scope="module")
def black_box():
    return rk.adapt(scores, IMAGES.shape[1:])


@pytest.fixture
def short_square(monkeypatch):
    for suite in (adaptive, autoattack):
        monkeypatch.setattr(suite, "Square", functools.partial(attacks.Square, queries=20))


@pytest.mark.parametrize("suite", ["default", "autoattack"])
def test_without_gradients_every_example_gets_the_whole_of_square(black_box, suite, tmp_path):
    fragile = np.flatnonzero(~ROBUST)  # Robust examples would use up the budget, which takes long.
    report = rk.evaluate(black_box, IMAGES[fragile], LABELS[fragile], rk.Linf(0.04), attacks=suite)
    assert [(s.name, s.budget, s.attacked) for s in report.stages] == [
        ("square", "5000 queries", len(fragile) - 6)
    ]
    assert report.robust_accuracy == 0 and not report.upper_bound and report.certified_accuracy is None
    assert not any("masked" in warning for warning in report.warnings)
    report.save(tmp_path)
    assert json.loads((tmp_path / "report.json").read_bytes())["gradients"] == "none"
    for text in (str(report), (tmp_path / "report.html").read_text(encoding="utf-8")):
        assert "gradient-free attacks only" in text and "surrogate" in text


def test_the_papers_columns_name_only_attacks_that_ran(black_box, short_square, monkeypatch):
    monkeypatch.setattr(paper, "BUDGETS", ["linf"])
    report = rk.evaluate(black_box, IMAGES, LABELS, BALL, attacks="paper")
    assert [column.name for column in report.columns] == ["square", "worst case"]


def test_a_gradient_attack_on_a_model_without_any_is_refused(black_box):
    with pytest.raises(ValueError, match=r"pgd20 needs gradients.*surrogate"):
        rk.evaluate(black_box, IMAGES, LABELS, BALL, attacks="square,pgd20")


def test_a_surrogate_lends_its_gradients_and_not_its_verdicts(short_square, monkeypatch):
    monkeypatch.setattr(adaptive, "_rounds", lambda board: board.attack(attacks.APGD(BALL, 10, "margin", 2)))
    surrogate = keras.Sequential([linear(), keras.layers.Rescaling(1, np.float32([0.1, 0, -0.1]))])
    report = rk.evaluate(rk.adapt(scores, IMAGES.shape[1:], surrogate=surrogate), IMAGES, LABELS, BALL)
    np.testing.assert_array_equal(report.verdicts == "open", ROBUST)
    transferred, square = report.attacks
    assert transferred.robust_accuracy == ROBUST.mean() and square.attacked == ROBUST.sum()
    assert report.gradients == "surrogate" and "gradients from a surrogate" in str(report)


def test_a_journal_is_not_reused_for_a_function_that_differs_only_off_the_clean_images(tmp_path):
    calls = []

    @dataclasses.dataclass(frozen=True)
    class Counted(Shift):
        needs_gradients = False

        def __call__(self, *arguments, **options):
            calls.append(None)
            return super().__call__(*arguments, **options)

    def run(function):
        rk.evaluate(function, IMAGES, LABELS, BALL, attacks=Counted(BALL, 0.02), checkpoint_dir=tmp_path)
        return len(calls)

    clipped = lambda images: scores(np.minimum(images, 0.75))  # noqa: E731
    assert [run(scores), run(scores), run(clipped), run(lambda images: 2 * scores(images))] == [1, 1, 2, 3]


def test_a_function_is_an_attack_and_is_never_recalled(unbounded, tmp_path):
    def brighten(classifier, images, labels, ball):
        return images + np.float32(step * ball.epsilon) * np.sign(KERNEL[:, 0]).reshape(images.shape[1:])

    broken = []
    for step in (0, 1):  # noqa: B007
        report = rk.evaluate(unbounded, IMAGES, LABELS, BALL, attacks=brighten, checkpoint_dir=tmp_path)
        broken.append(report.attacks[0].broken)
    assert report.suite == "brighten" and broken[0] == 0 < broken[1]


def test_a_shuffled_dataset_keeps_images_with_their_labels(bounded):
    dataset = tf.data.Dataset.from_tensor_slices((IMAGES, LABELS)).shuffle(60).batch(7)
    for arguments, options in [((BALL,), {}), ((None, BALL), {}), ((), {"ball": BALL})]:
        report = rk.evaluate(bounded, dataset, *arguments, **options, attacks=Shift(BALL))
        assert (report.examples, report.clean_accuracy, report.certified_accuracy) == (60, 0.9, ROBUST.mean())
    with pytest.raises(ValueError, match="labels"):
        rk.evaluate(bounded, IMAGES, ball=BALL)


@pytest.mark.parametrize("shape", [(30,), (15, 2), (2, 3, 5, 1)])
def test_inputs_of_any_rank_are_scored_and_drawn(shape):
    classifier = keras.Sequential([keras.Input(shape), keras.layers.Flatten(), keras.layers.Dense(3)])
    classifier.set_weights([KERNEL, np.zeros(3)])
    report = rk.evaluate(classifier, IMAGES.reshape(60, *shape), LABELS, BALL, attacks="apgd-t10")
    assert report.robust_accuracy == report.certified_accuracy == ROBUST.mean()
    assert report.adversarial.shape == (60, *shape)
    assert page.render(dataclasses.replace(report, samples=report.samples[:1])).count("data:image/png") == 3


def test_the_users_code_is_a_model_whose_report_goes_stale_with_its_checkpoint(command):
    Path("mine.py").write_text(
        "import numpy as np\n"
        "def build():\n"
        "    kernel = np.load('kernel.npy')\n"
        "    return lambda images: images.reshape(len(images), -1) @ kernel\n"
    )
    np.save("kernel.npy", KERNEL)
    linear().save("float.keras")
    flags = ("--model=mine.py:build", "--dataset=data.npz", "--image_size=6x5x1", "--epsilon=0.02")
    np.savez("large.npz", x_test=IMAGES.repeat(2, axis=1), y_test=LABELS)
    assert "--image_size" in command(flags[0], "--dataset=large.npz")
    assert "--surrogate" in command(*flags, "--attacks=fgsm")
    flags += ("--surrogate=float.keras",)
    assert "gradients from a surrogate" in command(*flags) and "already" in command(*flags)
    linear(scale=2).save("float.keras")
    assert "the surrogate differs" in command(*flags)
    np.save("kernel.npy", 2 * KERNEL)
    assert "the model has changed" in command(*flags)


def test_an_h5_file_is_certified(command):
    linear().save("m.h5")
    command("--model=m.h5", "--dataset=data.npz", "--epsilon=0.02")
    assert rk.Report.load("reports/m.h5_data_linf_0.02_square").certified_accuracy == ROBUST.mean()
