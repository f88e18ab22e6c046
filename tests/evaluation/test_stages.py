"""Proofs and attacks as stages, and the verdicts that they leave."""

import dataclasses
import math

import keras
import numpy as np
import pytest

import roboc_keras as rk
from roboc_keras import bounds
from roboc_keras.evaluation import adaptive, stages
from roboc_keras.evaluation.allotment import Allotment
from tests.evaluation.support import KERNEL, Shift, examples, linear, truly_robust

BALL = rk.Linf(0.02)
IMAGES, LABELS = examples()
ROBUST = truly_robust(IMAGES, LABELS, BALL)
CORRECT = (IMAGES.reshape(60, -1) @ KERNEL).argmax(axis=1) == LABELS


def worst_corners(images, labels, ball):
    slopes = KERNEL.T[None] - KERNEL.T[labels, None]
    corners = images.reshape(len(images), 1, -1) + np.float32(ball.epsilon) * np.sign(slopes)
    margins = np.where(np.eye(3)[labels], -np.inf, (corners * slopes).sum(axis=2))
    return corners[np.arange(len(images)), margins.argmax(axis=1)].reshape(images.shape)


@dataclasses.dataclass(frozen=True)
class Exact:
    """Decides every example of the linear classifier, as branching would."""

    after_attacks: float
    name, budget, needs_gradients = "exact", "3 corners", False

    def __call__(self, model, examples):
        images, labels, ball = examples[:3]
        return stages.Outcome(truly_robust(images, labels, ball), worst_corners(images, labels, ball))


def test_each_example_has_its_verdict(bounded, unbounded):
    for classifier, robust in ((bounded, "proved"), (unbounded, "open")):
        report = rk.evaluate(classifier, IMAGES, LABELS, BALL, attacks="apgd-t10")
        assert report.verdicts.tolist() == np.select([ROBUST, CORRECT], [robust, "broken"], "wrong").tolist()
        proofs = [(stage.name, stage.proved) for stage in report.stages if stage.kind == "proof"]
        assert proofs == [("intervals", ROBUST.sum()), ("linear bounds", 0), ("optimised bounds", 0)] * (
            robust == "proved"
        )


@pytest.mark.parametrize(("after", "place"), [(0, 0), (1, 1), (math.inf, 2)])
def test_a_new_proof_takes_its_turn_and_may_break_examples(bounded, monkeypatch, after, place):
    monkeypatch.setattr(stages, "PROOFS", (Exact(after),))
    report = rk.evaluate(bounded, IMAGES, LABELS, BALL, attacks=[Shift(BALL)] * 2)
    exact = report.stages[place]
    assert (exact.name, exact.proved, exact.broken) == ("exact", ROBUST.sum(), (CORRECT & ~ROBUST).sum())
    assert [stage.attacked for stage in report.attacks] == [54] * place + [0] * (2 - place)
    assert report.certified_accuracy == report.robust_accuracy and "open" not in report.verdicts


def test_the_default_suite_leaves_alone_what_a_later_proof_decides(bounded, monkeypatch):
    monkeypatch.setattr(stages, "PROOFS", (Exact(2),))
    report = rk.evaluate(bounded, IMAGES, LABELS, BALL)
    assert report.stages[2].proved == ROBUST.sum() and not any(s.attacked for s in report.stages[3:])


def test_a_late_proof_spares_examples_the_long_rounds(bounded, monkeypatch):
    monkeypatch.setattr(stages, "PROOFS", (Exact(stages.LATE), Exact(math.inf)))
    attacked = []
    monkeypatch.setattr(Allotment, "attack_nearest", lambda self, *_: attacked.append(len(self._board.open)))
    monkeypatch.setattr(adaptive, "_later_rounds", lambda ball: [[adaptive.Move(rk.attacks.FGSM(ball))]] * 3)
    rk.evaluate(bounded, IMAGES, LABELS, BALL)
    assert attacked == [ROBUST.sum(), 0, 0]


def test_a_proof_is_journalled_for_the_very_same_layers(tmp_path, monkeypatch):
    def run():
        return rk.evaluate(classifier, IMAGES, LABELS, BALL, attacks=Shift(BALL), checkpoint_dir=tmp_path)

    calls, certify = [], bounds.certify
    monkeypatch.setattr(bounds, "certify", lambda *args, **kw: calls.append(None) or certify(*args, **kw))
    classifier = linear(relu := keras.layers.ReLU(max_value=1.0))
    assert run().certified_accuracy == run().certified_accuracy == ROBUST.mean() and len(calls) == 1
    relu.max_value = 0.75  # No clean image reaches it.
    run()
    assert len(calls) == 2
