import dataclasses
from unittest.mock import MagicMock, Mock

import keras
import numpy as np
import pytest
import tensorflow as tf

import roboc_keras as rk
from roboc_keras import attacks, bounds, forward
from roboc_keras.attacks import compiled
from roboc_keras.evaluation import adaptive, autoattack, lists, paper
from roboc_keras.evaluation.scoreboard import Scoreboard
from tests.evaluation.support import KERNEL, Apply, Shift, examples, linear, truly_robust

BALL = rk.Linf(0.02)
IMAGES, LABELS = examples()


@pytest.mark.parametrize("ball", [BALL, rk.L2(0.09), rk.L1(0.2)], ids=lambda ball: ball.name)
def test_default_finds_the_exact_answer(unbounded, ball):
    report = rk.evaluate(unbounded, IMAGES, LABELS, ball)
    truth = truly_robust(IMAGES, LABELS, ball)
    assert 0.1 < truth.mean() < report.clean_accuracy == 0.9
    assert report.robust_accuracy == report.attacks[-1].robust_accuracy == truth.mean()
    np.testing.assert_array_equal(unbounded(report.adversarial).numpy().argmax(axis=1) == LABELS, truth)
    np.testing.assert_array_equal(report.adversarial[truth], IMAGES[truth])
    assert np.all(ball.contains(IMAGES, report.adversarial))
    assert not report.upper_bound and not report.warnings
    assert report.certified_accuracy is None and "Apply" in report.no_certificate


def test_default_spends_little_on_an_honest_classifier(unbounded):
    report = rk.evaluate(unbounded, IMAGES, LABELS, BALL)
    queries = [
        stage.attacked * int(stage.budget.split()[0]) for stage in report.attacks if stage.name == "square"
    ]
    assert 0 < sum(queries) < 0.05 * 5000 * report.robust_accuracy * len(LABELS)


@pytest.mark.parametrize(("breaks", "runs"), [([9], 1), ([10, 9, 8], 3), ([50, 30, 0], 3)])
def test_the_last_round_repeats_while_it_breaks_a_tenth_of_the_unbroken_examples(breaks, runs, monkeypatch):
    class Board(Mock):
        open = property(lambda self: np.flatnonzero(self.unbroken[:80]))  # The others are proved.

    board, last = Board(ball=BALL, unbroken=np.ones(100, bool)), adaptive._later_rounds(BALL)[-1][0]
    outcomes = Mock(side_effect=breaks)

    def attack_nearest(*move):
        if move == last:
            board.unbroken[board.open[: outcomes()]] = False

    allotment = MagicMock(attack_nearest=attack_nearest)
    monkeypatch.setattr(adaptive, "Allotment", lambda board: allotment)
    monkeypatch.setattr(adaptive, "_later_rounds", lambda ball: [[], [last]])
    monkeypatch.setattr(adaptive, "_bfloat16_suits", lambda board: False)
    adaptive._rounds(board)
    assert outcomes.call_count == runs and board.unbroken.sum() == 100 - sum(breaks)


@pytest.mark.parametrize(("brightness", "precision"), [(0, "bfloat16"), (100, "float32")])
def test_default_searches_in_bfloat16_only_where_margins_survive_it(brightness, precision, monkeypatch):
    """The kernel's columns add up to 0, so the brightness changes nothing but the rounding."""
    monkeypatch.setattr(forward.precision, "bfloat16_is_faster", lambda: True)
    monkeypatch.setattr(adaptive, "_later_rounds", lambda ball: [[]])
    used, run = [], Scoreboard.attack
    monkeypatch.setattr(
        Scoreboard,
        "attack",
        lambda board, a, *rest, **k: used.append(a.precision) or run(board, a, *rest, **k),
    )
    ball = rk.Linf(0.03)
    report = rk.evaluate(linear(Apply(lambda x: x + brightness)), IMAGES, LABELS, ball, batch_size=4)
    assert used == ["float32", precision, precision, "float32"]
    np.testing.assert_array_equal(report.verdicts == "open", truly_robust(IMAGES, LABELS, ball))


def test_certified_examples_are_not_attacked(bounded):
    report = rk.evaluate(bounded, IMAGES, LABELS, BALL)
    assert report.certified_accuracy == report.robust_accuracy == truly_robust(IMAGES, LABELS, BALL).mean()
    assert report.attacks[0].attacked == round(60 * (report.clean_accuracy - report.certified_accuracy))
    assert not report.upper_bound


def test_attack_certified_breaks_no_certificate(bounded):
    report = rk.evaluate(bounded, IMAGES, LABELS, BALL, attacks="apgd-ce20", attack_certified=True)
    assert report.attacks[0].attacked == 54
    assert report.robust_accuracy >= report.certified_accuracy > 0 and not report.warnings


def test_a_false_certificate_is_withdrawn(bounded, monkeypatch):
    monkeypatch.setattr(bounds, "certify", lambda _, images, *args, **kwargs: np.ones(len(images), bool))
    report = rk.evaluate(bounded, IMAGES, LABELS, BALL, attacks="apgd-ce20", attack_certified=True)
    assert report.certified_accuracy is None and "withdrawn" in report.warnings[0]


def test_autoattack_runs_the_standard_stages_and_names_its_substitution(bounded):
    report = rk.evaluate(bounded, IMAGES, LABELS, BALL, attacks="autoattack")
    assert [stage.name for stage in report.attacks] == ["apgd-ce", "apgd-t", "fab-t", "square"]
    budgets = ["100 steps", "9 x 100 steps", "9 x 100 steps", "5000 queries"]
    assert [stage.budget for stage in report.attacks] == budgets
    assert report.robust_accuracy == truly_robust(IMAGES, LABELS, BALL).mean()
    assert any("plain margin" in warning for warning in report.warnings)


def test_autoattack_in_l1_has_five_restarts_and_five_targets():
    first, second, *_ = autoattack.standard(rk.L1(1))
    assert (first.restarts, second.targets) == (5, 5)


def test_paper_prints_a_row_of_table_5(unbounded, monkeypatch):
    monkeypatch.setattr(paper, "default_epsilon", lambda norm, _: {"l1": 0.2, "l2": 0.09, "linf": 0.3}[norm])
    monkeypatch.setattr(paper, "is_mnist_shaped", lambda _: True)
    monkeypatch.setattr(
        autoattack, "standard", lambda ball: [attacks.APGD(ball, 10), attacks.Square(ball, 5)]
    )
    monkeypatch.setattr(paper, "CarliniWagner", lambda ball: attacks.CarliniWagner(ball, steps=5, rounds=1))
    report = rk.evaluate(unbounded, IMAGES, LABELS, BALL, attacks="paper")
    found = {(column.norm, column.name): column for column in report.columns}
    assert list(found) == [
        *[("l1", name) for name in ("dense-pgd50", "slide")],
        *[("l2", name) for name in ("dense-pgd100", "carlini-wagner", "autoattack")],
        *[("linf", name) for name in ("fgsm", "pgd50", "deepfool", "autoattack")],
        *[(norm, "worst case") for norm in ("l1", "l2", "linf")],
    ]
    assert all(column.accuracy >= found[column.norm, "worst case"].accuracy for column in report.columns)
    assert found["linf", "worst case"].accuracy == report.robust_accuracy
    assert found["linf", "fgsm"].epsilon == BALL.epsilon
    # The column is that attack alone, on every image, whatever ran before it.
    alone = attacks.FGSM(BALL, loss="plain_ce")(unbounded, IMAGES, LABELS)
    assert found["linf", "fgsm"].accuracy == np.mean(
        (alone.reshape(60, -1) @ KERNEL).argmax(axis=1) == LABELS
    )
    assert "worst case" in str(report)


def test_gradient_attacks_alone_give_an_upper_bound(unbounded):
    alone = rk.evaluate(unbounded, IMAGES, LABELS, BALL, attacks="apgd-ce20")
    both = rk.evaluate(unbounded, IMAGES, LABELS, BALL, attacks="apgd-ce20, square10")
    assert alone.upper_bound and "upper bound" in str(alone)
    assert not both.upper_bound and "upper bound" not in str(both)
    assert both.attacks[1].attacked == round(60 * alone.robust_accuracy)


def test_every_name_builds_its_attack():
    for name in lists.ATTACKS:
        (attack,) = lists.listed(name, rk.L1(1) if name in ("slide", "dense-pgd") else rk.L2(1))
        assert attack.name.rstrip("0123456789") == name
    pgd, square = lists.listed("PGD20,square7", BALL)
    assert (pgd.steps, square.queries) == (20, 7)


def test_repeated_calls_print_nothing_trace_nothing_and_see_new_weights(unbounded, capfd):
    plan = [attacks.APGD(BALL, 5), attacks.Square(BALL, 5)]
    first = rk.evaluate(unbounded, IMAGES, LABELS, BALL, attacks=plan)
    np.testing.assert_array_equal(unbounded.get_weights()[0], KERNEL)
    graphs = len(compiled._GRAPHS[unbounded])
    unbounded.set_weights([-KERNEL])
    try:
        second = rk.evaluate(unbounded, IMAGES[:33], LABELS[:33], BALL, attacks=plan)
    finally:
        unbounded.set_weights([KERNEL])
    assert second.clean_accuracy < 0.2 < first.robust_accuracy
    assert len(compiled._GRAPHS[unbounded]) == graphs
    assert tuple(capfd.readouterr()) == ("", "")


def test_evaluation_runs_in_true_float32(unbounded):
    seen, uses_tf32 = [], tf.config.experimental.tensor_float_32_execution_enabled

    @dataclasses.dataclass(frozen=True)
    class Watched(Shift):
        def perturb(self, classifier, examples, random):
            seen.append(uses_tf32())
            return examples.images

    rk.evaluate(unbounded, IMAGES, LABELS, BALL, attacks=Watched(BALL))
    assert seen == [False] and uses_tf32()


def test_the_seed_decides_the_result(unbounded):
    first, again, other = (
        rk.evaluate(unbounded, IMAGES, LABELS, BALL, attacks="square20", seed=seed, batch_size=4).adversarial
        for seed in (1, 1, 2)
    )
    assert np.array_equal(first, again) and not np.array_equal(first, other)


def test_a_curve_never_rises_and_ends_at_the_report(unbounded):
    balls = [rk.Linf(epsilon) for epsilon in (0.02, 0, 0.0201, 0.01)]
    report = rk.evaluate(unbounded, IMAGES, LABELS, balls, attacks="square3")
    assert [point.epsilon for point in report.curve] == [0, 0.01, 0.02, 0.0201]
    accuracies = [point.robust_accuracy for point in report.curve]
    assert accuracies == sorted(accuracies, reverse=True)
    assert (accuracies[0], accuracies[-1]) == (report.clean_accuracy, report.robust_accuracy)


def test_epsilon_zero_stops_after_one_round(unbounded):
    report = rk.evaluate(unbounded, IMAGES, LABELS, rk.Linf(0))
    assert report.robust_accuracy == report.clean_accuracy
    assert [stage.name for stage in report.attacks] == ["apgd-ce", "apgd-t-margin", "square", "apgd-ce"]


def test_bytes_are_scored_as_pixels(unbounded):
    as_bytes = np.rint(IMAGES * 255).astype(np.uint8)
    reports = [
        rk.evaluate(unbounded, x, LABELS, BALL, attacks="apgd-ce5") for x in (as_bytes, as_bytes / 255)
    ]
    np.testing.assert_allclose(reports[0].adversarial, reports[1].adversarial, atol=1e-6)


def test_a_stopped_evaluation_repeats_nothing_and_ends_the_same(unbounded, tmp_path, monkeypatch):
    search, calls, stop_at = attacks.Square.perturb, [], [3]

    def counted(*arguments):
        if len(calls) in stop_at:
            raise KeyboardInterrupt
        calls.append(None)
        return search(*arguments)

    def run(**changes):
        calls.clear()
        settings = {"attacks": "square10,square20", "batch_size": 4, "checkpoint_dir": tmp_path} | changes
        return rk.evaluate(unbounded, IMAGES, LABELS, BALL, **settings), len(calls)

    monkeypatch.setattr(attacks.Square, "perturb", counted)
    with pytest.raises(KeyboardInterrupt):
        run()
    stop_at.clear()
    (resumed, rest), (unbroken, everything) = run(), run(checkpoint_dir=None)
    assert rest == everything - 3
    np.testing.assert_array_equal(resumed.adversarial, unbroken.adversarial)

    damaged = next(tmp_path.iterdir())
    damaged.write_bytes(damaged.read_bytes()[:200])
    with pytest.warns(UserWarning, match="attacked again"):
        assert run()[1] == 1
    assert run(seed=1)[1] == run(seed=1, checkpoint_dir=None)[1]
    unbounded.set_weights([2 * KERNEL])
    try:
        assert run()[1] == everything
    finally:
        unbounded.set_weights([KERNEL])


def test_attacks_hold_one_chunk_however_many_examples_there_are(unbounded):
    sizes = []

    @dataclasses.dataclass(frozen=True)
    class Watched(Shift):
        def perturb(self, classifier, examples, random):
            sizes.append(len(examples.images))
            return examples.images

    rk.evaluate(unbounded, *examples(3000), BALL, attacks=Watched(BALL), batch_size=128)
    assert sum(sizes) == 2700 and max(sizes) == 512


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"images": IMAGES * 255}, "Divide by 255"),
        ({"labels": LABELS + 1}, "3 classes"),
        ({"ball": rk.Linf(8)}, "8/255"),
        ({"ball": rk.L2(128)}, "128/255"),
        ({"ball": 0.3}, "must be a ball"),
        ({"ball": [BALL, rk.L2(1)]}, "one norm"),
        ({"ball": [BALL, rk.Linf(1)], "attacks": "paper"}, "one epsilon"),
        ({"attacks": "pdg20"}, "no attack 'pdg20'"),
        ({"attacks": "default,square"}, "one suite"),
        ({"attacks": "fgsm3"}, "one step"),
        ({"attacks": "pgd0"}, "steps"),
        ({"attacks": "slide"}, "l1"),
        ({"attacks": []}, "`attacks`"),
        ({"attacks": [attacks.PGD(rk.Linf(0.5))]}, "not within"),
        ({"attacks": [Shift(BALL, by=0.1)]}, "outside"),
        ({"seed": -1}, "seed"),
        ({"batch_size": 0}, "batch_size"),
        ({"class_names": ["one"]}, "class_names"),
    ],
)
def test_bad_arguments_are_named(unbounded, changes, message):
    with pytest.raises(ValueError, match=message):
        rk.evaluate(unbounded, **({"images": IMAGES, "labels": LABELS, "ball": BALL} | changes))


@pytest.mark.parametrize(("classes", "dtype"), [(2, "mixed_float16"), (1000, "float32")])
def test_default_takes_any_class_count_and_precision(classes, dtype, monkeypatch):
    monkeypatch.setattr(adaptive, "_later_rounds", lambda ball: [adaptive._opening(ball)])
    dense = keras.layers.Dense(classes, kernel_initializer=keras.initializers.HeNormal(0), dtype=dtype)
    classifier = keras.Sequential([keras.Input((6, 5, 1)), keras.layers.Flatten(), dense])
    labels = np.argmax(classifier(IMAGES), axis=1)
    report = rk.evaluate(classifier, IMAGES, labels, rk.Linf(0.05))
    assert report.robust_accuracy == np.mean(np.argmax(classifier(report.adversarial), axis=1) == labels) < 1
    assert sum(row.examples for row in report.classes) == 60
