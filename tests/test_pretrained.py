"""The shipped models still earn the figures in their reports and in the README."""

import io
import json
import tarfile
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

import roboc_keras as rk
from roboc_keras import calibration, provenance
from roboc_keras.evaluation import stages
from roboc_keras.models import shipped

README = (Path(__file__).parents[1] / "README.md").read_text(encoding="utf-8")
DEBIAN_FASHION = Path("/usr/share/datasets/fashion-mnist")


def stated(name):
    return json.loads((shipped.FOLDER / name / "report.json").read_text(encoding="utf-8"))


def whole_test_set(name, request):
    if name == "fashion_mnist" and not DEBIAN_FASHION.is_dir():
        pytest.skip("needs Debian's dataset-fashion-mnist")
    folder = request.getfixturevalue("shared_data") / "mnist" if name == "mnist" else None
    return rk.data.load(name, data_dir=folder, splits=("test",)).test


@pytest.mark.parametrize(
    ("name", "epsilon"), [("fashion_mnist", 0.3), ("mnist", 0.3), ("cifar10_certified", 2 / 255)]
)
def test_the_readme_quotes_the_report(name, epsilon):
    report = stated(name)
    assert (report["examples"], report["suite"], report["epsilon"]) == (10_000, "default", epsilon)
    figures = " | ".join(
        f"{100 * report[f'{kind}_accuracy']:.2f}" for kind in ("clean", "robust", "certified")
    )
    assert figures in README.replace("**", "")
    assert (shipped.FOLDER / name / "model.keras").stat().st_size <= 5_000_000
    assert rk.runs.read_config(shipped.FOLDER / name)["settings"]["dataset"] == name.removesuffix(
        "_certified"
    )


@pytest.mark.parametrize("name", ["fashion_mnist", "mnist"])
def test_clean_and_certified_accuracy_are_as_stated(name, request, monkeypatch):
    """Only what intervals prove, since the later proofs take minutes on a whole test set."""
    monkeypatch.setattr(stages, "PROOFS", (stages.Intervals(),))
    test, classifier = whole_test_set(name, request), rk.models.pretrained(name)
    report = rk.evaluate(classifier, test.images, test.labels, rk.Linf(0.3), attacks="fgsm")
    assert report.clean_accuracy == pytest.approx(stated(name)["clean_accuracy"], abs=0.0005)
    later = sum(stage["proved"] for stage in stated(name).get("stages", [])[1:]) / report.examples
    assert report.certified_accuracy == pytest.approx(stated(name)["certified_accuracy"] - later, abs=0.0005)


@pytest.mark.parametrize("name", ["fashion_mnist", "mnist"])
def test_a_fresh_attack_finds_the_stated_robust_accuracy(name, request):
    """Compared through the gap above the certificate, whose sampling error is far the smaller."""
    test = whole_test_set(name, request) if name == "mnist" else rk.data.load("fashion_mnist_sample").test
    report = rk.evaluate(rk.models.pretrained(name), test.images[:300], test.labels[:300], rk.Linf(0.3))
    gap = stated(name)["robust_accuracy"] - stated(name)["certified_accuracy"]
    error = np.sqrt(gap * (1 - gap) / 300)
    assert report.robust_accuracy - report.certified_accuracy == pytest.approx(gap, abs=2.5 * error)


def test_an_unknown_name_lists_the_models():
    with pytest.raises(ValueError, match="cifar10, cifar10_certified, fashion_mnist, mnist"):
        rk.models.pretrained("imagenet")


def test_the_shipped_probabilities_are_calibrated(request):
    test, classifier = whole_test_set("fashion_mnist", request), rk.models.pretrained("fashion_mnist")
    logits = classifier.predict(rk.data.as_pixels(test.images), batch_size=500, verbose=0)
    assert calibration.calibration_error(logits, test.labels, provenance.of(classifier).temperature) <= 0.03


def test_the_colour_model_is_small_and_quoted_as_reported():
    report, record = stated("cifar10"), provenance.of(rk.models.pretrained("cifar10"))
    assert (record.norm, record.epsilon, report["epsilon"]) == ("linf", 8 / 255, 8 / 255)
    assert f"{100 * report['clean_accuracy']:.2f} | {100 * report['robust_accuracy']:.2f}" in README.replace(
        "**", ""
    )
    assert (shipped.FOLDER / "cifar10" / "model.keras").stat().st_size <= 10_000_000


@pytest.fixture(scope="module")
def cifar_sample(shared_data):
    """100 images of the JPEG copy of the test set, which costs a model a point or two."""
    names, images, labels = rk.class_names(rk.models.pretrained("cifar10")), [], []
    with tarfile.open(shared_data / "cifar10-jpeg.tar.gz", "r|gz") as archive:
        for member in archive:
            *_, split, name, file = ("", "", *member.name.split("/"))
            if split == "test" and file.endswith("00.jpg"):
                images.append(np.asarray(Image.open(io.BytesIO(archive.extractfile(member).read()))))
                labels.append(names.index(name))
    assert len(labels) == 100
    return np.stack(images), labels


def test_the_colour_model_withstands_an_attack(cifar_sample):
    report = rk.evaluate(
        rk.models.pretrained("cifar10"), *cifar_sample, rk.Linf(8 / 255), attacks="apgd-ce10"
    )
    assert report.clean_accuracy > 0.65
    assert report.robust_accuracy > 0.3


def test_the_certified_colour_model_is_proved_and_no_attack_breaks_a_proof(cifar_sample):
    classifier = rk.models.pretrained("cifar10_certified")
    ball = rk.Linf(provenance.of(classifier).epsilon)
    report = rk.evaluate(classifier, *cifar_sample, ball, attacks="fgsm,apgd-ce20", attack_certified=True)
    assert ball.epsilon == 2 / 255
    assert report.certified_accuracy > 0.45
