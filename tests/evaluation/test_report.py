import dataclasses
import json
import shutil
from html.parser import HTMLParser
from pathlib import Path

import numpy as np
import pytest

import roboc_keras as rk
from roboc_keras.evaluation import page, uncertainty
from roboc_keras.evaluation.report import FILES
from tests.evaluation.support import examples, linear, truly_robust

STORED = Path(__file__).parents[1] / "stored"
IMAGES, LABELS = examples()
BALL = rk.Linf(0.02)


@pytest.fixture(scope="module")
def report(bounded):
    names = ["<b>x", 'é"><script>', "{{ 7 * 191 }}"]
    return rk.evaluate(bounded, IMAGES, LABELS, [rk.Linf(0.01), BALL], class_names=names)


class Page(HTMLParser):
    def __init__(self, html):
        super().__init__()
        self.tags, self.sources, self.text = [], [], []
        self.feed(html)

    def handle_starttag(self, tag, attributes):
        self.tags.append(tag)
        self.sources += [value for name, value in attributes if name in ("src", "href")]

    def handle_data(self, data):
        self.text.append(data)


def test_the_headline_can_be_recomputed_from_the_files(report, bounded, tmp_path):
    report.save(tmp_path)
    assert {path.name for path in tmp_path.iterdir()} == set(FILES)
    content = json.loads((tmp_path / "report.json").read_bytes())
    with np.load(tmp_path / "adversarial.npz") as arrays:
        assert (
            np.mean(np.argmax(bounded(arrays["images"]), 1) == arrays["labels"]) == content["robust_accuracy"]
        )
    fixed = {"examples": 60, "norm": "linf", "epsilon": 0.02, "seed": 0, "warnings": [], "format_version": 3}
    assert fixed.items() <= content.items() and {"clean_accuracy", "certified_accuracy"} <= set(content)
    assert {"name", "robust_accuracy", "seconds"} <= set(content["attacks"][0])
    for kind in ("clean", "robust"):
        by_class = [row[f"{kind}_accuracy"] for row in content["classes"]]
        assert content[f"balanced_{kind}_accuracy"] == pytest.approx(np.mean(by_class))
        assert f"{np.mean(by_class):.2%}" in str(report)
    assert rk.Report.load(tmp_path) == report
    assert rk.Report.load(tmp_path).verdicts.tolist() == content["verdicts"] == report.verdicts.tolist()


def test_class_figures_are_those_of_each_class(report):
    truth = truly_robust(IMAGES, LABELS, BALL)
    for label, row in enumerate(report.classes):
        assert row.examples == np.sum(label == LABELS)
        assert row.robust_accuracy == row.certified_accuracy == truth[label == LABELS].mean()


def test_the_page_is_self_contained_and_names_stay_text(report):
    parsed = Page(page.render(dataclasses.replace(report, settings={"model": "<u>m", "dataset": "d"})))
    assert {row.name for row in report.classes} <= set(parsed.text)
    assert not {"script", "link", "u"} & set(parsed.tags)
    assert len(parsed.sources) == 1 + 3 * len(report.samples) > 1
    assert all(source.startswith("data:image/") for source in parsed.sources)


def test_a_failed_save_keeps_the_old_report(report, tmp_path, monkeypatch):
    report.save(tmp_path)
    monkeypatch.setattr(page, "render", lambda _: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        dataclasses.replace(report, adversarial=IMAGES).save(tmp_path)
    np.testing.assert_array_equal(rk.Report.load(tmp_path).adversarial, report.adversarial)


@pytest.mark.parametrize(("hits", "count"), [(0, 10), (10, 10), (182, 200), (1, 1), (4835, 10_000)])
def test_the_interval_is_wilsons(hits, count):
    z, share = 1.959964, hits / count
    for end in (interval := uncertainty.interval(share, count)):
        assert abs(share - end) == pytest.approx(z * np.sqrt(end * (1 - end) / count), abs=1e-6)
    assert interval[0] < interval[1]


@pytest.mark.parametrize(("version", "split", "copies"), [(1, None, None), (2, "test", 5), (3, "test", 5)])
def test_the_stored_report_opens(tmp_path, version, split, copies):
    stored = rk.Report.load(STORED / f"report_v{version}")
    assert (stored.split, stored.copies, stored.ignored_classes) == (split, copies, ())
    assert stored.balanced_robust_accuracy == pytest.approx(
        np.mean([c.robust_accuracy for c in stored.classes])
    )
    assert stored.robust_accuracy == np.mean(np.argmax(linear()(stored.adversarial), 1) == stored.labels)
    assert stored.examples == 20 and len(stored.curve) == 2 and "Certified" in str(stored)
    stored.save(tmp_path)
    assert rk.Report.load(tmp_path) == stored
    assert [stage.name for stage in stored.attacks] == ["pgd10", "square", "radii"][: max(version, 2)]
    assert (stored.broken_radii is None) == (stored.files is None) == (not stored.comparison) == (version < 3)
    assert stored.verdicts is None if version == 1 else np.mean(stored.verdicts == "proved") == 0.5


@pytest.mark.parametrize(
    ("content", "message"),
    [('{"format_version": 4}', "Upgrade"), ("[]", "not written by"), ("{", "not written by")],
)
def test_other_files_are_refused(tmp_path, content, message):
    (tmp_path / "report.json").write_text(content)
    with pytest.raises(ValueError, match=message):
        rk.Report.load(tmp_path)


@pytest.mark.parametrize("name", ["report.json", "adversarial.npz"])
def test_a_flipped_bit_is_named_or_leaves_a_whole_report(tmp_path, name):
    whole = rk.Report.load(shutil.copytree(STORED / "report_v2", tmp_path / "report"))
    good, random, refused = (tmp_path / "report" / name).read_bytes(), np.random.default_rng(0), 0
    for place in [*range(200), *range(-200, 0), *random.integers(len(good), size=100)]:
        bad = bytearray(good)
        bad[place] ^= 1 << int(random.integers(8))
        (tmp_path / "report" / name).write_bytes(bad)
        try:
            report = rk.Report.load(tmp_path / "report")
        except ValueError as error:
            assert "damaged" in str(error) or "Upgrade" in str(error)
            refused += 1
        else:
            assert "Robust" in str(report) and np.array_equal(report.adversarial, whole.adversarial)
    assert refused > 200
