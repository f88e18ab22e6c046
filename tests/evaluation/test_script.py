import json
import subprocess
import sys
import warnings
from pathlib import Path

import filelock
import keras
import numpy as np
import pytest
from PIL import Image

import roboc_keras as rk
from roboc_cli import evaluate as script
from roboc_cli import evaluation_job
from roboc_keras.evaluation import lists
from roboc_keras.layers import NamedDense
from roboc_keras.models import shipped
from tests.evaluation.support import KERNEL, SHAPE, Shift, examples, linear

IMAGES, LABELS = examples()


@pytest.fixture
def command(tmp_path, monkeypatch, capsys):
    """Runs the script in an empty folder. Only the attack `fgsm` is real; `square` is spared its tracing."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(script, "load_tensorflow", lambda: None)
    monkeypatch.setattr(warnings, "formatwarning", warnings.formatwarning)
    monkeypatch.setitem(lists.ATTACKS, "square", Shift)
    np.savez("data.npz", x_test=IMAGES, y_test=LABELS)

    def run(*flags):
        usual = [] if any(flag.startswith("--attacks") for flag in flags) else ["--attacks=square"]
        monkeypatch.setattr(sys, "argv", ["evaluate.py", *usual, *flags])
        try:
            script.run()
        except SystemExit:
            return capsys.readouterr().err
        return capsys.readouterr().out

    return run


def make_run(dataset, classifier):
    Path("run").mkdir()
    classifier.save("run/model.keras")
    settings = {"dataset": str(Path(dataset).resolve()), "data_dir": None, "norm": "l2", "epsilon": 0.09}
    Path("run/config.json").write_text(
        json.dumps({"format_version": 1, "finished": True, "settings": settings})
    )


def test_a_run_supplies_the_settings_and_takes_the_report(command):
    make_run("data.npz", linear())
    assert "95% interval" in command("--model=run", "--attacks=fgsm", "--examples=40")
    folder = Path("run/report_l2_0.09_fgsm_first40")
    report = rk.Report.load(folder)
    assert (report.norm, report.epsilon, report.examples) == ("l2", 0.09, 40)
    assert report.robust_accuracy < report.clean_accuracy == 0.9
    assert not list(folder.glob(".unfinished*"))


def test_a_finished_report_is_replaced_only_on_request(command):
    linear().save("m.keras")
    flags = ("--model=m.keras", "--dataset=data.npz", "--epsilon=8/255")
    command(*flags)
    (path,) = Path("reports").glob("m_data_linf_0.03137_square/report.json")
    original = path.read_bytes()
    assert "already" in command(*flags)
    assert "seed was 0 and is now 1" in command(*flags, "--seed=1", f"--output_dir={path.parent}")
    with filelock.FileLock(path.with_name(".report.lock")):
        assert "Another evaluation" in command(*flags)
    linear(scale=2).save("m.keras")
    assert "the model has changed" in command(*flags)
    assert path.read_bytes() == original
    command(*flags, "--overwrite")
    assert path.read_bytes() != original
    path.unlink()
    assert "already holds adversarial.npz" in command(*flags)


def test_the_same_command_resumes(command, monkeypatch):
    make_run("data.npz", linear())
    with monkeypatch.context() as patch:
        patch.setattr(rk.Report, "save", lambda *_: (_ for _ in ()).throw(KeyboardInterrupt))
        assert "carry on" in command("--model=run")
    monkeypatch.setattr(Shift, "_search", None)
    assert "Resuming" in command("--model=run")


def test_a_lone_test_folder_is_matched_to_the_model(command):
    """It lacks a class, sorts the others in another order, and has larger images, in colour."""
    head = NamedDense(3, class_names=["white", "absent", "black"])
    classifier = keras.Sequential([keras.Input(SHAPE), keras.layers.Flatten(), head])
    head.set_weights([np.ones_like(KERNEL) * [1, 0, -1], np.array([-15, 0, 15])])
    classifier.save("m.keras")
    for colour in ("white", "black"):
        Path("photos/test", colour).mkdir(parents=True)
        Image.new("RGB", (20, 12), colour).save(f"photos/test/{colour}/0.png")
    command("--model=m.keras", "--dataset=photos", "--output_dir=out", "--epsilon=0.1,0.6")
    report = rk.Report.load("out")
    assert report.clean_accuracy == 1 and [row.name for row in report.classes] == ["white", "black"]
    assert [point.certified_accuracy for point in report.curve] == [1, 0]


@pytest.mark.parametrize("model", ["run", "run/model.keras"])
def test_a_run_is_not_scored_on_its_training_images(command, model):
    for index, image in enumerate(IMAGES):
        Path("photos", str(index % 3)).mkdir(parents=True, exist_ok=True)
        Image.fromarray(np.uint8(image[..., 0] * 255)).save(f"photos/{index % 3}/{index}.png")
    make_run("photos", linear())
    command(f"--model={model}", "--dataset=photos", "--output_dir=out")
    assert rk.Report.load("out").examples == len(rk.data.load("photos").test) < 60


def test_a_pretrained_model_brings_its_dataset_and_ball(command, monkeypatch, tmp_path):
    (tmp_path / "fashion_mnist_sample").mkdir()
    model = keras.Sequential([keras.Input((28, 28, 1)), keras.layers.Flatten(), keras.layers.Dense(10)])
    model.save(tmp_path / "fashion_mnist_sample" / "model.keras")
    monkeypatch.setattr(shipped, "FOLDER", tmp_path)
    assert "Linf epsilon 0.3, 5 examples" in command(
        "--model=pretrained:fashion_mnist_sample", "--examples=5"
    )
    assert "Choose from" in command("--model=pretrained:other")


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--help"], "--attack_certified"),
        ([], "--model is needed"),
        (["--model=absent.keras"], "nothing at absent.keras"),
        (["--model=."], "--dataset is needed"),
        (["--model=.", "--dataset=absent.npz"], "nothing at absent.npz"),
        (["--model=.", "--epsilon=much"], "8/255"),
        (["--model=.", "--attacks=pgd20,sqaure"], "'sqaure'"),
        (["--model=.", "--norm=l3"], "linf"),
        (["--model=.", "--examples=0"], "examples"),
    ],
)
def test_help_and_mistakes_need_no_tensorflow(tmp_path, flags, message):
    code = "import sys; sys.modules['tensorflow'] = None; from roboc_cli.evaluate import run; run()"
    setup = f"import sys; sys.path.insert(0, {str(Path(script.__file__).parents[1])!r}); "
    done = subprocess.run(
        [sys.executable, "-c", setup + code, *flags], cwd=tmp_path, capture_output=True, text=True
    )
    assert message in done.stdout + done.stderr and len(done.stderr.splitlines()) == done.returncode
    assert not list(tmp_path.iterdir())


def test_the_script_and_the_library_agree():
    assert (tuple(lists.ATTACKS), lists.SUITES) == (script.ATTACKS, script.SUITES)
    assert {*script._flags(), "run_folder"} == set(evaluation_job.Job.__dataclass_fields__)
