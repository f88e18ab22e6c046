import csv
import dataclasses
import re

import numpy as np
import pytest

import roboc_keras as rk
from roboc_keras.evaluation import assembly, confusion, page, summary
from roboc_keras.evaluation.progress import Progress
from roboc_keras.models import shipped
from tests.evaluation.support import examples

IMAGES, LABELS = examples()
NAMES = ["=cmd|' /C calc'!A0", "-1", "'tis"]
FILES = [
    "=1+1.png",
    " @a.png",
    "\t+b.png",
    'c,"d"\n=e.png',
    "caf\udce9.png",
    "ü<b>.png",
    *map(str, range(54)),
]


@pytest.fixture(scope="module")
def report(bounded):
    ball = rk.Linf(8 / 255)
    return rk.evaluate(bounded, IMAGES, LABELS, ball, attacks="fgsm", class_names=NAMES, files=FILES)


def test_the_table_of_examples_has_every_verdict_and_no_formula(report, tmp_path):
    report.save(tmp_path)
    with (tmp_path / "examples.csv").open(newline="", encoding="utf-8-sig") as file:
        rows = list(csv.DictReader(file))
    assert not any(cell.strip().startswith(tuple("=+-@")) for row in rows for cell in row.values())
    rows = [{name: cell.removeprefix("'") for name, cell in row.items()} for row in rows]
    assert [row["file"] for row in rows] == [name.replace("\udce9", "\\udce9") for name in FILES]
    assert [row["label"] for row in rows] == [NAMES[label] for label in LABELS]
    assert [int(row["index"]) for row in rows] == list(range(60))
    for row in rows:
        assert (row["verdict"] == "wrong") == (row["prediction"] != row["label"])
        assert (row["verdict"] in ("open", "proved")) == (row["adversarial_prediction"] == row["label"])
        assert row["stage"] == {"proved": "intervals", "broken": "fgsm"}.get(row["verdict"], "")
    assert rk.Report.load(tmp_path).files.tolist() == FILES


def test_the_answer_comes_first_and_stages_are_folded(report):
    last = report.stages[-1]
    idle = dataclasses.replace(last, name="idle", attacked=0, broken=0)
    shown = dataclasses.replace(report, stages=(*report.stages, idle, last), certified_accuracy=0.1)
    assert str(shown).startswith(
        f"Accuracy under attack at Linf epsilon 8/255: between 10.00% and {report.robust_accuracy:.2%}\n"
    )
    for text in (str(shown), page.render(shown)):
        assert "idle" not in text and "2 runs" in text and "Weakest" in text and "exact" not in text
    assert all(FILES[sample.index][-4:] in page.render(report) for sample in report.samples)


@pytest.mark.parametrize(
    ("epsilon", "text"),
    [
        (8 / 255, "8/255"),
        (np.float32(4 / 255), "4/255"),
        (0.5 / 255, "0.5/255"),
        (0.2, "0.2"),
        (0.031, "0.031"),
    ],
)
def test_epsilon_reads_as_it_was_typed(epsilon, text):
    assert summary.epsilon_text(float(epsilon)) == text


def test_the_confusion_matrix_counts_predictions_under_attack(report, bounded):
    expected = np.zeros((3, 3), int)
    np.add.at(expected, (LABELS, np.argmax(bounded(report.adversarial), 1)), 1)
    np.testing.assert_array_equal(confusion.under_attack(report).counts, expected)


def test_a_thousand_classes_make_a_small_page_that_shows_the_commonest_mistake(report):
    labels, names = np.arange(5000) % 1000, tuple(f"n{label}" for label in range(1000))
    attacked = np.where(labels == 700, 12, np.random.default_rng(0).integers(-1, 1000, 5000))
    figures = assembly.figures(np.zeros((5000, *IMAGES.shape[1:])), labels, names, labels, attacked, None)
    many = dataclasses.replace(
        report, **figures | {"samples": ()}, labels=labels, class_names=names, examples=5000, files=None
    )
    matrix = confusion.under_attack(many)
    assert matrix.counts[matrix.rows.index("n700"), matrix.columns.index("n12")] == 5
    assert (matrix.counts.sum(axis=1) == 5).all() and len(matrix.columns) <= confusion.MOST_CLASSES
    assert len(page.render(many)) < 400_000 and len(str(many).splitlines()) < 30


@pytest.mark.parametrize(
    "path", sorted(shipped.FOLDER.glob("*/report.json")), ids=lambda path: path.parent.name
)
def test_a_shipped_report_opens_without_its_images(path, tmp_path):
    stored = rk.Report.load(path.parent)
    assert stored.adversarial is None and f"{stored.robust_accuracy:.2%}" in str(stored).splitlines()[0]
    stored.save(tmp_path)
    assert rk.Report.load(tmp_path) == stored


def test_the_time_left_covers_later_stages_balls_and_radii():
    now = [0.0]
    progress = Progress(False, parts=2, final_passes=500, clock=lambda: now[0])
    progress.next_part()
    progress.expect(3000)
    with progress.stage("pgd", 100, passes=10) as advance:
        assert progress.seconds_left() is None
        now[0] = 5
        advance(50)
    assert progress.seconds_left() == pytest.approx(25 + 30 + 5)


def test_one_bar_covers_the_whole_evaluation(bounded, capsys, monkeypatch):
    monkeypatch.setattr("roboc_keras.evaluation.progress._SECONDS_BETWEEN_LINES", 0)
    rk.evaluate(bounded, IMAGES, LABELS, [rk.Linf(0.01), rk.Linf(0.03)], attacks="fgsm,fgsm", progress=True)
    drawn = capsys.readouterr().err
    shares = list(map(int, re.findall(r"(\d+)%", drawn)))
    assert shares[0] == 0 and shares[-1] > 50 and "\n" not in drawn and "left: fgsm" in drawn


def test_the_bar_slows_down_when_more_work_turns_up(capsys, monkeypatch):
    monkeypatch.setattr("roboc_keras.evaluation.progress._SECONDS_BETWEEN_LINES", 0)
    now = [0.0]
    with Progress(True, clock=lambda: now[0]) as progress:
        progress.next_part()
        progress.expect(200)
        for more in (0, 400, 0):
            progress.expect_more(more)
            with progress.stage("pgd", 10, passes=10) as advance:
                now[0] += 10
                advance(10)
    drawn = re.findall(r"(\d+)%[^%]*about 00:(\d+) left: pgd 10/10", capsys.readouterr().err)
    assert drawn == [("50", "10"), ("60", "40"), ("70", "30")]


def test_time_reserved_for_branching_gives_way_to_its_own_pace():
    now = [0.0]
    progress = Progress(False, clock=lambda: now[0])
    progress.next_part()
    progress.reserved = lambda: 100
    with progress.stage("branching", 10, is_reserved=True) as advance:
        assert progress.seconds_left() == 100
        now[0] = 4
        advance(2)
        assert progress.seconds_left() == 16
