"""Linear bounds and branching within an evaluation."""

import csv

import keras
import numpy as np
import pytest

import roboc_keras as rk
from roboc_keras import bounds
from roboc_keras.bounds import parallel
from roboc_keras.bounds.linear import lowering
from tests.evaluation.support import Shift, examples, truly_robust

IMAGES, LABELS = examples(20)
BALL = rk.Linf(0.02)


def evaluate(classifier, ball=BALL, **options):
    return rk.evaluate(classifier, IMAGES, LABELS, ball, attacks=Shift(ball), **options)


def counted(monkeypatch, name, replacement=None):
    calls, method = [], replacement or getattr(bounds.Verifier, name)
    monkeypatch.setattr(bounds.Verifier, name, lambda *args, **kw: calls.append(args) or method(*args, **kw))
    return calls


@pytest.mark.parametrize("ball", [rk.L2(0.08), rk.L1(0.2)], ids=repr)
def test_other_norms_are_proved_as_themselves_and_branching_breaks_the_rest(bounded, ball, monkeypatch):
    monkeypatch.setattr(parallel, "usable_cores", lambda: 2)
    report, truth = evaluate(bounded, ball, prove=30), truly_robust(IMAGES, LABELS, ball)
    stages = {stage.name: stage for stage in report.stages}
    assert (report.verdicts == "proved").tolist() == truth.tolist() and "open" not in report.verdicts
    assert stages["linear bounds"].proved > stages["intervals"].proved and stages["branching"].broken > 0
    assert (np.argmax(bounded(report.adversarial), axis=1) == LABELS).tolist() == truth.tolist()


def test_bounds_that_prove_nothing_stop_early(bounded, monkeypatch):
    calls = counted(monkeypatch, "proves")
    monkeypatch.setattr(parallel, "usable_cores", lambda: 1)
    report = evaluate(bounded, rk.Linf(0.25))
    assert [stage.attacked for stage in report.stages] == [18, 18, 4, 8] and len(calls) == 12


def test_a_time_out_is_open_and_only_a_longer_budget_tries_it_again(bounded, monkeypatch, tmp_path):
    decide = bounds.Verifier.decide

    def slow_on_class_0(self, image, label, ball, seconds):
        return (False, image) if label == 0 and seconds < 20 else decide(self, image, label, ball, seconds)

    calls = counted(monkeypatch, "decide", slow_on_class_0)
    first = evaluate(bounded, prove=10, checkpoint_dir=tmp_path)
    left, tried = (first.verdicts == "open").sum(), len(calls)
    assert 0 < left < tried
    for seconds in (10, 5):
        assert evaluate(bounded, prove=seconds, checkpoint_dir=tmp_path).verdicts.tolist() == list(
            first.verdicts
        )
    assert len(calls) == tried
    assert "open" not in evaluate(bounded, prove=20, checkpoint_dir=tmp_path).verdicts
    assert len(calls) == tried + left


def test_a_network_past_the_limit_keeps_its_intervals_and_refuses_branching(bounded, monkeypatch):
    monkeypatch.setattr(lowering, "MOST_WEIGHTS", 10)
    assert evaluate(bounded).certified_accuracy == truly_robust(IMAGES, LABELS, BALL).mean()
    with pytest.raises(ValueError, match="10 weights"):
        evaluate(bounded, prove=1)


@pytest.mark.parametrize("seconds", [-1, np.inf, np.nan, "10", True, None])
def test_prove_takes_seconds(bounded, seconds):
    with pytest.raises(ValueError, match="`prove` must be"):
        evaluate(bounded, prove=seconds)


@pytest.mark.parametrize(
    ("name", "rows"), [("avgpool", [17, 25]), ("dense_256x2", [43, 44]), ("maxpool", [70, 84])]
)
def test_known_answers(shared_data, name, rows):
    folder = shared_data / "vnncomp"
    questions = list(csv.DictReader((folder / "instances.csv").read_text().splitlines()))
    test = rk.data.load("mnist", data_dir=shared_data / "mnist").test
    model = keras.saving.load_model(folder / f"{name}.keras")
    checker = bounds.Verifier(model, rk.data.as_pixels(test.images[:2]))
    for question in (questions[row] for row in rows):
        image, label = rk.data.as_pixels(test.images[int(question["test_index"])]), int(question["label"])
        proved, found = checker.decide(image, label, rk.Linf(float(question["epsilon"])), 120)
        assert proved == (question["truth"] == "robust") == (np.argmax(model(found[None])) == label)
