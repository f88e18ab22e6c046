import json
import subprocess
import sys
from pathlib import Path

import filelock
import keras
import numpy as np
import pytest
from PIL import Image

import roboc_keras as rk
from roboc_cli import evaluate as script
from roboc_cli import evaluation_job
from roboc_keras import provenance
from roboc_keras.evaluation import lists, model_files
from roboc_keras.layers import NamedDense
from roboc_keras.models import shipped
from roboc_keras.runs.splits import TrainingSet
from tests.evaluation.support import KERNEL, SHAPE, Shift, examples, linear

IMAGES, LABELS = examples()


def make_run(dataset, classifier, **config):
    Path("run").mkdir()
    classifier.save("run/model.keras")
    settings = {"dataset": str(Path(dataset).resolve()), "data_dir": None, "norm": "l2", "epsilon": 0.09}
    Path("run/config.json").write_text(
        json.dumps({"format_version": 1, "finished": True, "settings": settings, **config})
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
    monkeypatch.setattr(Shift, "perturb", None)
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


def test_class_names_give_the_order_of_a_model_without_any(command):
    linear().save("m.keras")
    np.savez("named.npz", x_test=IMAGES, y_test=2 - LABELS, class_names=["a", "b", "c"])
    flags = ("--model=m.keras", "--dataset=named.npz", "--output_dir=out")
    assert "3 outputs" in command(*flags, "--class_names=c,b")
    command(*flags, "--class_names=c,b,a")
    assert rk.Report.load("out").clean_accuracy == 0.9


def put_photos(folder, images=IMAGES):
    for index, image in enumerate(images):
        Path(folder, str(index % 3)).mkdir(parents=True, exist_ok=True)
        Image.fromarray(np.uint8(image[..., 0] * 255)).save(f"{folder}/{index % 3}/{index}.png")


@pytest.mark.parametrize(("model", "moved"), [("run", False), ("run/model.keras", False), ("run", True)])
def test_a_run_without_a_sketch_is_scored_on_the_images_it_held_back_by_name(command, model, moved):
    put_photos("photos")
    dataset = rk.data.load("photos", hold_back="name")
    make_run("photos", linear(), data_fingerprint=TrainingSet(dataset, None, by_class=False).fingerprint())
    folder = Path("photos").rename("moved") if moved else "photos"
    command(f"--model={model}", f"--dataset={folder}", "--output_dir=out")
    assert rk.Report.load("out").examples == len(dataset.test) < 60


def test_a_model_knows_its_threat_and_training_images_wherever_they_lie(command, monkeypatch, tmp_path):
    put_photos("photos")
    dataset, classifier = rk.data.load("photos"), linear()
    provenance.attach(classifier, provenance.Provenance(norm="l2", epsilon=0.07, sketch=dataset.sketch))
    classifier.save("m.keras")
    for path in list(Path("photos").rename("moved").glob("*/*")):
        path.rename(path.with_stem(f"renamed {path.stem}"))
    put_photos("new", examples(seed=2)[0])
    monkeypatch.setenv("HOME", str(tmp_path))
    assert "Split: held-back tenth" in command("--model=~/m.keras", "--dataset=~/moved", "--output_dir=~/out")
    report = rk.Report.load("out")
    assert (report.norm, report.epsilon, report.examples) == ("l2", 0.07, len(dataset.test))
    said = command("--model=m.keras", "--dataset=new", "--norm=Linf")
    assert "Linf epsilon 8/255, 60 examples" in said and "Split: all images" in said


def test_a_folder_too_small_to_hold_images_back_says_so(command):
    put_photos("photos", IMAGES[:4])
    make_run("photos", linear())
    assert "too few" in command("--model=run")


def test_the_report_names_its_split_and_counts_copies(command):
    linear().save("m.keras")
    put_photos("photos/train", IMAGES[:6])
    put_photos("photos/val")
    said = command("--model=m.keras", "--dataset=photos", "--output_dir=out")
    report = rk.Report.load("out")
    assert (report.split, report.copies) == ("validation", 6) and said.index("Data:") < said.index(
        "Evaluating"
    )
    for text in (" ".join(said.split()), Path("out/report.html").read_text(encoding="utf-8")):
        assert "validation images, not test" in text and "6 of the 60 images are copies" in text


def test_a_subset_of_sorted_data_holds_every_class(command):
    linear().save("m.keras")
    order = np.argsort(LABELS)
    np.savez("sorted.npz", x_test=np.uint16(IMAGES[order] * 1000), y_test=LABELS[order])
    command("--model=m.keras", "--dataset=sorted.npz", "--max_value=1000", "--examples=9", "--output_dir=out")
    report = rk.Report.load("out")
    assert len(report.classes) == 3 and report.adversarial.max() == pytest.approx(0.75, abs=0.01)


def test_a_wrong_input_range_stops_and_names_the_flag_that_works(command):
    linear(keras.layers.Rescaling(1, -10), keras.layers.ReLU()).save("m.keras")
    flags = ("--model=m.keras", "--dataset=data.npz", "--output_dir=out")
    assert "--preprocess=0,255" in command(*flags) and not Path("out").exists()
    command(*flags, "--preprocess=0,255")
    assert rk.Report.load("out").clean_accuracy == 0.9
    assert "already" in command(*flags, "--preprocess=0,255")
    assert "preprocess was" in command(*flags, "--preprocess=0,1")


@pytest.mark.parametrize("kind", ["no channels", "flat", "sigmoid", "dictionary"])
def test_ordinary_models_beside_another_tools_config(command, kind):
    inputs = keras.Input({"no channels": SHAPE[:2], "flat": (30,)}.get(kind, SHAPE))
    head = keras.layers.Dense(1, "sigmoid") if kind == "sigmoid" else keras.layers.Dense(2)
    scores = head(keras.layers.Flatten()(inputs))
    head.set_weights([KERNEL[:, :1] - KERNEL[:, 1:2] if kind == "sigmoid" else KERNEL[:, 1::-1], head.bias])
    keras.Model(inputs, {"logits": scores} if kind == "dictionary" else scores).save("model.keras")
    Path("config.json").write_text('{"format_version": 7, "lr": 0.001}')
    np.savez("two.npz", x_test=IMAGES, y_test=(IMAGES.reshape(60, -1) @ KERNEL[:, 1::-1]).argmax(axis=1))
    command("--model=model.keras", "--dataset=two.npz", "--output_dir=out")
    report = rk.Report.load("out")
    assert report.clean_accuracy == 1 > report.certified_accuracy > 0


@pytest.mark.parametrize("damage", [lambda text: text[:-9], lambda text: text.replace("epsilon", "epsilom")])
def test_a_runs_damaged_config_is_not_taken_for_another_tools(command, damage):
    make_run("data.npz", linear())
    Path("run/config.json").write_text(damage(Path("run/config.json").read_text()))
    assert "damaged" in command("--model=run", "--dataset=data.npz")


def test_an_epsilon_in_bytes_is_refused_once_the_norm_is_known(command):
    linear().save("m.keras")
    assert "Did you mean 8/255?" in command("--model=m.keras", "--dataset=data.npz", "--epsilon=8")


def test_a_pretrained_model_brings_its_dataset_and_ball(command, monkeypatch, tmp_path):
    make_run("data.npz", linear())
    monkeypatch.setattr(shipped, "FOLDER", tmp_path)
    assert "L2 epsilon 0.09, 5 examples" in command("--model=pretrained:run", "--examples=5")
    provenance.attach(classifier := linear(), provenance.Provenance(norm="linf", epsilon=0.01))
    classifier.save("run/model.keras")
    assert "Linf epsilon 0.01, 5 examples" in command("--model=pretrained:run", "--examples=5")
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
        (["--model=a", "--model=b"], "more than once"),
        (["--model=.", "--examples=0"], "examples"),
        (["--model=absent.py:build"], "nothing at absent.py."),
        (["--model=.", "--dataset=d", "--surrogate=absent"], "--surrogate"),
        (["--model=.", "--min_robust_accuracy=40"], "0.4 for 40%"),
        (["--model=.", "--prove=nan"], "--prove"),
        (["--model=.", "--dataset=d", "--compare=absent"], "--compare"),
        (["--model=.", "--image_size=8x8x2"], "48x64x3"),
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
    assert set(script._flags()) >= set(evaluation_job.Job.__dataclass_fields__)


def test_a_report_of_format_1_is_kept_and_never_shown_as_current(command):
    linear().save("m.keras")
    flags = ("--model=m.keras", "--dataset=data.npz", "--output_dir=out")
    command(*flags)
    content = json.loads((path := Path("out/report.json")).read_bytes())
    del content["stages"], content["verdicts"]
    path.write_text(old := json.dumps(content | {"format_version": 1}))
    said = command(*flags)
    assert "format 1" in said and "--overwrite" in said and "%" not in said and path.read_text() == old
    assert "Robust" in command(*flags, "--overwrite") and "already" in command(*flags)


def test_the_digests_of_a_shipped_report_still_match():
    stated = json.loads((shipped.FOLDER / "mnist/report.json").read_bytes())["settings"]
    assert model_files.file_digest(shipped.FOLDER / "mnist/model.keras") == stated["weights_digest"]
    stored = Path(__file__).parents[1] / "stored/run_v1/run/model.keras"
    assert model_files.file_digest(stored) == "6ec46e4e2c61d80cf1f607dfdaa1b421"
