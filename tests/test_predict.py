import csv
import io
import shutil
import sys
import warnings
from pathlib import Path

import keras
import numpy as np
import pytest
from PIL import Image
from scipy.special import softmax

import roboc_keras as rk
from roboc_cli import predict as script
from roboc_keras import provenance
from roboc_keras.data import unlabelled
from tests.evaluation.support import KERNEL, SHAPE, examples, linear, truly_robust

PIXELS = np.uint8(examples(12)[0] * 255)
LOGITS = PIXELS.reshape(12, -1) / 255 @ KERNEL


@pytest.fixture
def command(tmp_path, monkeypatch, capsys):
    """Gives the exit status, the rows and standard error."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(script, "load_tensorflow", lambda: None)
    monkeypatch.setattr(warnings, "formatwarning", warnings.formatwarning)
    Path("photos/deeper").mkdir(parents=True)
    for index, image in enumerate(PIXELS):
        Image.fromarray(image[..., 0]).save(f"photos/{'deeper/' * (index > 8)}{index:02}.png")

    def run(*arguments):
        monkeypatch.setattr(sys, "argv", ["predict.py", *arguments])
        status = 0
        try:
            script.run()
        except SystemExit as stop:
            status = stop.code
        out, err = capsys.readouterr()
        return status, list(csv.DictReader(io.StringIO(out))), err

    return run


@pytest.mark.parametrize("after", [(), (keras.layers.Softmax(),)], ids=["logits", "softmax"])
def test_classes_probabilities_and_certificates_follow_the_models_record(command, after):
    names = ("=a", "b", "c")
    record = provenance.Provenance(norm="linf", epsilon=0.02, temperature=2.5, class_names=names)
    provenance.attach(model := linear(after=after), record)
    model.save("m.keras")
    status, rows, said = command("--model=m.keras", "photos")
    classes = LOGITS.argmax(axis=1)
    assert status == 0 and "epsilon 0.02" in said and "not calibrated" not in said
    assert [int(Path(row["file"]).stem) for row in rows] == list(range(12))
    assert [row["class"] for row in rows] == [("'=a", "b", "c")[index] for index in classes]
    probabilities = [float(row["probability"]) for row in rows]
    np.testing.assert_allclose(probabilities, softmax(LOGITS / 2.5, axis=1).max(axis=1), rtol=1e-5)
    robust = truly_robust(PIXELS / 255, classes, rk.Linf(0.02))
    assert [row["certified"] == "true" for row in rows] == robust.tolist() and 0 < robust.sum() < 12


def test_unreadable_files_are_named_and_the_rest_classified(command):
    linear().save("m.keras")
    Path("photos/cut.png").write_bytes(Path("photos/00.png").read_bytes()[:50])
    Path("photos/notes.txt").write_text("no image")
    shutil.make_archive("photos", "zip", "photos/deeper")
    Path("photos/gone.jpg").symlink_to("nowhere")
    Image.open("photos/03.png").convert("RGB").save("=1+1.bmp")
    with pytest.warns(UserWarning, match="notes.txt"):
        status, rows, said = command("photos", "--model=m.keras", "=1+1.bmp", "photos.zip")
    assert status == 1 and all(
        text in said for text in ("cut.png", "gone.jpg", "2 file(s)", "not calibrated")
    )
    assert len(rows) == 12 + 1 + 3 and rows[12] == rows[3] | {"file": "'=1+1.bmp"}
    assert list(rows[0]) == ["file", "class", "probability"]


def test_a_model_of_another_framework_gets_no_certificate(command):
    Path("mine.py").write_text(
        "import numpy as np\nfrom scipy.special import softmax\n"
        "def build():\n"
        f"    return lambda x: softmax(x.reshape(len(x), -1) @ np.array({KERNEL.tolist()}), axis=1)"
    )
    flags = ("--model=mine.py:build", "photos/00.png")
    assert "--image_size" in command(*flags)[2]
    (row,) = command(*flags, "--image_size=6x5x1", "--class_names=a,b,c")[1]
    assert row["class"] == "abc"[LOGITS[0].argmax()]
    assert float(row["probability"]) == pytest.approx(softmax(LOGITS[0]).max(), rel=1e-4)
    assert "there can be none" in command(*flags, "--image_size=6x5x1", "--epsilon=0.1")[2]


@pytest.mark.parametrize(
    ("paths", "message"), [((), "Name the image"), (("absent",), "absent"), (("e",), "no images")]
)
def test_mistakes_are_refused_before_the_model_loads(command, paths, message):
    Path("m.keras").touch()
    Path("e").mkdir()
    status, rows, said = command("--model=m.keras", *paths)
    assert (status, rows) == (1, []) and message in said


def test_files_are_decoded_only_as_they_are_needed(command):
    taken = []
    files = (taken.append(file) or file for file in unlabelled.listed(["photos/00.png"] * 2000))
    assert next(unlabelled.decoded(files, SHAPE, None))[1].shape == SHAPE and len(taken) <= 256
