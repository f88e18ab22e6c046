import csv
import errno
import json
import shutil
import signal
from pathlib import Path

import filelock
import keras
import numpy as np
import pytest
import tensorflow as tf

import roboc_keras as rk
from roboc_keras import calibration, provenance
from roboc_keras.runs import Observer, Run, checkpoints, read_config, validation
from roboc_keras.runs.job import Material
from roboc_keras.runs.splits import TrainingSet
from tests.runs_support import tiny_job, weights_in

STORED = Path(__file__).parent / "stored"


class Interrupter(Observer):
    def __init__(self, step=None):
        self.step, self.steps, self.warnings = step, [], []

    def stepped(self, run):
        self.steps.append(run.progress.step)
        if run.progress.step == self.step:
            signal.raise_signal(signal.SIGINT)

    def warned(self, message):
        self.warnings.append(message)


def history_in(folder):
    with (folder / "history.csv").open() as file:
        return [{k: float(v) for k, v in row.items() if v and k != "seconds"} for row in csv.DictReader(file)]


@pytest.fixture(scope="module")
def job(tmp_path_factory):
    return tiny_job(tmp_path_factory.mktemp("job"))


@pytest.fixture(scope="module")
def unbroken(job, tmp_path_factory):
    folder = tmp_path_factory.mktemp("unbroken")
    Run(job, folder).train()
    return folder


@pytest.fixture(scope="module")
def stopped_original(job, tmp_path_factory):
    folder = tmp_path_factory.mktemp("stopped")
    with pytest.raises(KeyboardInterrupt):
        Run(job, folder).train(observer=Interrupter(step=6))
    return folder


@pytest.fixture
def stopped(stopped_original, tmp_path):
    """A run that Ctrl-C stopped in the middle of its second epoch."""
    return shutil.copytree(stopped_original, tmp_path / "run")


@pytest.fixture
def scripted(monkeypatch):
    """Replace validation's findings by `(pgd, robust)` pairs, one an epoch."""

    def script(*epochs, start=(0.0, 0.0)):
        def measure(validator, ball, step):
            pgd, robust = epochs[step // 4 - 1] if step else start
            figures = {"clean": 0.9, "one_step": pgd, "pgd": pgd, "robust": robust, "certified": None}
            return {f"val_{name}_accuracy": value for name, value in figures.items()}

        monkeypatch.setattr(validation.Validator, "measure", measure)

    return script


def test_a_finished_run_holds_all_that_was_promised(unbroken):
    config, history = read_config(unbroken), history_in(unbroken)
    assert (config["format_version"], config["finished"], config["settings"]["epsilon"]) == (2, True, 0.1)
    assert [row["epoch"] for row in history] == [0, 1, 2, 3]
    assert history[-1]["val_clean_accuracy"] > 0.9
    assert history[-1]["val_certified_accuracy"] <= history[-1]["val_robust_accuracy"]
    assert len(list((unbroken / "tensorboard").glob("events.*"))) >= 1
    images = np.random.default_rng(0).random((5, 6, 6, 3), np.float32)
    served = tf.saved_model.load(str(unbroken / "saved_model" / "1")).signatures["serving_default"]
    saved = keras.saving.load_model(unbroken / "model.keras")
    np.testing.assert_allclose(served(images=images)["logits"], saved(images), atol=1e-4)


@pytest.mark.parametrize(("truncated", "first_step"), [(False, 7), (True, 5)])
def test_a_resumed_run_ends_like_an_unbroken_one(job, unbroken, stopped, truncated, first_step):
    if truncated:
        newest = max((stopped / "checkpoints").iterdir())
        newest.write_bytes(newest.read_bytes()[:2000])
    observer = Interrupter()
    Run(job, stopped).train(observer=observer, overwrite=True)
    assert observer.steps == list(range(first_step, 13))
    assert any("is damaged" in message for message in observer.warnings) == truncated
    np.testing.assert_array_equal(weights_in(stopped), weights_in(unbroken))
    assert history_in(stopped) == [pytest.approx(row, rel=1e-5) for row in history_in(unbroken)]


def test_a_full_disk_leaves_the_checkpoints_and_the_best_model(job, stopped, monkeypatch):
    def fill_up(path, **arrays):
        Path(path).write_bytes(b"PK")
        raise OSError(errno.ENOSPC, "No space left on device")

    before = {
        path: path.read_bytes() for path in stopped.rglob("*") if path.is_file() and path.name != ".lock"
    }
    monkeypatch.setattr(np, "savez", fill_up)
    with pytest.raises(OSError, match="No space"):
        Run(job, stopped).train()
    assert {path: path.read_bytes() for path in before} == before
    assert not list(stopped.rglob("*partial*"))


def test_a_worse_epoch_after_a_resume_leaves_the_best_model(job, tmp_path, scripted):
    scripted((0.8, 0.8), (0.6, 0.6), (0.65, 0.65))
    with pytest.raises(KeyboardInterrupt):
        Run(job, tmp_path).train(observer=Interrupter(step=5))
    best = weights_in(tmp_path)
    Run(job, tmp_path).train()
    np.testing.assert_array_equal(weights_in(tmp_path), best)
    assert read_config(tmp_path)["best"]["epoch"] == 1


def test_the_attack_grows_when_the_model_evades_it(job, tmp_path, scripted):
    scripted((0.8, 0.6), (0.3, 0.3), (0.3, 0.3))
    observer = Interrupter()
    Run(job | {"bound_weight": 0.0}, tmp_path).train(observer=observer)
    assert [row["attack_steps"] for row in history_in(tmp_path)] == [2, 2, 4, 8]
    assert "masked" in observer.warnings[0]
    assert "fell by 30 points" in observer.warnings[1]


def test_other_runs_are_never_replaced_unasked(job, unbroken, stopped, tmp_path):
    with pytest.raises(ValueError, match=r"finished run.*--overwrite"):
        Run(job, unbroken).train()
    with pytest.raises(ValueError, match=r"alpha was 0.15 and is now 0.5"):
        Run(job | {"alpha": 0.5}, stopped).train()
    with filelock.FileLock(stopped / ".lock"), pytest.raises(ValueError, match="Another process"):
        Run(job | {"alpha": 0.5}, stopped).train(overwrite=True)
    with pytest.raises(ValueError, match="its own start"):
        Run(job | {"model": str(stopped / "model.keras")}, stopped)
    (tmp_path / "model.keras").write_text("a user's file")
    with pytest.raises(ValueError, match="would replace"):
        Run(job, tmp_path).train()
    for checkpoint in (stopped / "checkpoints").iterdir():
        checkpoint.write_bytes(b"")
    with pytest.raises(ValueError, match="damaged"):
        Run(job, stopped).train()
    assert len(history_in(stopped)) == 2


def test_overwrite_replaces_the_run_and_nothing_else(job, stopped, scripted):
    scripted((0.5, 0.5))
    (stopped / "notes.txt").write_text("mine")
    Run(job | {"epochs": 1}, stopped).train(overwrite=True)
    assert (stopped / "notes.txt").read_text() == "mine"
    assert max((stopped / "checkpoints").iterdir()).name == "step-000000004.npz"


def test_changed_images_are_not_resumed_on(job, stopped):
    config = read_config(stopped) | {"data_fingerprint": "other"}
    (stopped / "config.json").write_text(json.dumps(config))
    with pytest.raises(ValueError, match="images have changed"):
        Run(job, stopped).train()


def test_nan_stops_the_run(job, tmp_path):
    with pytest.raises(validation.TrainingFailed, match="NaN"):
        Run(job | {"learning_rate": 1e30}, tmp_path).train()
    assert not read_config(tmp_path)["finished"]


def test_a_collapse_to_one_class_stops_the_run(job):
    run = Run(job)
    classifier = run.trainer.classifier
    classifier.set_weights([np.zeros_like(w) for w in classifier.get_weights()])
    with pytest.raises(validation.TrainingFailed, match="collapsed to one class"):
        validation.Validator(classifier, run.images.validation, True, 64).measure(rk.Linf(0.1), step=4)
    assert run.folder.path == Path(
        "runs/data_fast_linf0.1_alpha0.15_augment1_batch_size64_epochs3_learning_rate0.01_start"
    )


def test_validation_is_held_out_and_each_image_comes_once_an_epoch():
    images = np.linspace(0, 1, 500, dtype=np.float32).reshape(500, 1, 1, 1)
    dataset = rk.data.Dataset("sorted", rk.data.Split(images, np.arange(500) // 250), None, None, 2)
    training = TrainingSet(dataset, examples=None)
    epochs = [np.concatenate([x for (x, _), _ in training.batches(64, 0, epoch)]).ravel() for epoch in (0, 1)]
    assert sorted([*epochs[0], *training.validation.images.ravel()]) == list(images.ravel())
    assert list(epochs[0]) != list(epochs[1])
    assert set(training.validation.labels) == set(TrainingSet(dataset, examples=20).labels) == {0, 1}


def test_a_run_stored_in_format_1_resumes(tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(STORED / "run_v1", tmp_path / "stored"))
    before, observer = history_in(Path("run")), Interrupter()
    Run(read_config("run")["choices"], "run").train(observer=observer)
    assert observer.steps == list(range(7, 13))
    assert history_in(Path("run"))[0] == before[0] | {"step": 4}
    assert read_config("run")["settings"]["warm_start"]
    assert history_in(Path("run"))[-1]["val_clean_accuracy"] > 0.9


def test_a_model_stored_in_format_1_gives_its_stored_logits():
    model = keras.saving.load_model(STORED / "run_v1" / "run" / "model.keras")
    with np.load(STORED / "run_v1" / "expected.npz") as expected:
        np.testing.assert_allclose(model(expected["images"]), expected["logits"], atol=1e-5)


def test_a_newer_format_asks_for_an_upgrade(stopped):
    (stopped / "config.json").write_text(json.dumps(read_config(stopped) | {"format_version": 99}))
    with pytest.raises(ValueError, match="Upgrade"):
        read_config(stopped)


def test_a_run_of_format_1_is_found_under_the_name_that_its_defaults_gave_it(tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(STORED / "run_v1", tmp_path / "stored"))
    old = Path(shutil.copytree("run", "runs/data_fast_linf0.1_alpha0.99"))
    choices = read_config("run")["choices"]
    run = Run(choices)
    assert (run.folder.path, run.settings.warm_start, run.settings.balance) == (old, True, False)
    assert Run(choices | {"seed": 1}).folder.path != old


@pytest.mark.parametrize("place", [10, 46, 50])
def test_a_flipped_bit_in_a_checkpoint_s_index_costs_only_that_checkpoint(job, stopped, place):
    run, newest = Run(job, stopped), max((stopped / "checkpoints").iterdir())
    content = bytearray(newest.read_bytes())
    content[content.rfind(b"PK\x01\x02") + place] ^= 0x40
    newest.write_bytes(content)
    warnings = []
    found = checkpoints.newest_intact(stopped / "checkpoints", run.trainer, warnings.append)
    assert found == min((stopped / "checkpoints").iterdir()).read_bytes()
    assert newest.name in warnings[0]


@pytest.mark.parametrize("key", ["data_fingerprint", "choices", "finished"])
def test_a_config_without_a_key_is_called_damaged(job, stopped, key):
    config = {name: value for name, value in read_config(stopped).items() if name != key}
    (stopped / "config.json").write_text(json.dumps(config))
    with pytest.raises(ValueError, match=r"config\.json is damaged"):
        Run(job, stopped).train()


def test_warnings_reach_a_caller_who_gives_no_observer(job, tmp_path, scripted):
    scripted((0.8, 0.6))
    with pytest.warns(UserWarning, match="masked"):
        Run(job | {"bound_weight": 0.0, "epochs": 1}, tmp_path).train()


def test_a_model_that_withstands_only_one_step_is_found_out():
    row = {"epoch": 1, "ramping": 0, "val_certified_accuracy": None, "val_one_step_accuracy": 0.35}
    honest, evading = ([row | {"val_pgd_accuracy": x, "val_robust_accuracy": x}] for x in (0.22, 0.02))
    assert validation.evasion(honest, "linf", 0.03) is None
    assert "one attack step" in validation.evasion(evading, "linf", 0.03)
    assert validation.evasion(evading, "linf", 0.2) is None  # Too few images to tell.


def test_the_model_carries_its_threat_and_its_data(job, unbroken):
    model = keras.saving.load_model(unbroken / "model.keras")
    record, split = provenance.of(model), Material(job).images.validation
    assert (record.norm, record.epsilon) == ("linf", 0.1)
    assert record.sketch is not None
    fitted = calibration.fit_temperature(model(rk.data.as_pixels(split.images)), split.labels)
    assert record.temperature == pytest.approx(fitted, rel=1e-3)


def test_choices_may_be_paths_numpy_numbers_or_none(job, stopped):
    loose = {name: Path(job[name]) for name in ("dataset", "model")} | {"epochs": np.int64(3), "seed": None}
    assert Run(job | loose).folder.path == Run(job).folder.path
    with pytest.raises(KeyboardInterrupt):
        Run(job | loose, stopped).train(observer=(observer := Interrupter(step=7)))
    assert observer.steps == [7]
    with pytest.raises(ValueError, match="Say what to train on"):
        Run({"epochs": 1})


def test_a_model_is_read_once_for_itself_and_once_for_the_trainer(job, monkeypatch):
    reads, read = [], rk.adapters.load_keras
    monkeypatch.setattr(rk.adapters, "load_keras", lambda path: reads.append(path) or read(path))
    Run(job)
    assert len(reads) == 2


def test_a_run_never_ends_worse_than_the_model_it_started_from(job, unbroken, tmp_path, scripted):
    scripted((0.5, 0.5), (0.55, 0.55), start=(0.6, 0.6))
    Run(job | {"model": str(unbroken / "model.keras"), "epochs": 2}, tmp_path).train()
    assert read_config(tmp_path)["best"]["epoch"] == 0
    np.testing.assert_array_equal(weights_in(tmp_path), weights_in(unbroken))


@pytest.mark.parametrize("method", ["orthogonal", "pgd_at"])
def test_a_headless_backbone_with_another_input_range_trains(job, tmp_path, method):
    keras.utils.set_random_seed(0)
    keras.Sequential([keras.Input((6, 6, 3)), keras.layers.Conv2D(8, 3, activation="relu")]).save(
        tmp_path / "body.keras"
    )
    choices = {
        "model": str(tmp_path / "body.keras"),
        "preprocess": (-1, 1),
        "method": method,
        "learning_rate": 0.05,
    }
    run = Run(job | choices | {"bound_weight": 0.0}, tmp_path / "run")
    assert run.train(observer=Interrupter()).output_shape == (None, 3)
    assert run.best_row["val_clean_accuracy"] == 1
    if method == "orthogonal":  # The new head is fitted before the first step.
        assert run.progress.history[0]["val_clean_accuracy"] == 1


def test_a_model_with_class_names_gets_a_new_head_for_another_task(job, tmp_path):
    def named(*names):
        head = rk.OrthogonalDense(len(names), class_names=names)
        keras.Sequential([keras.Input((6, 6, 3)), keras.layers.Flatten(), head]).save(tmp_path / "m.keras")
        return job | {"model": str(tmp_path / "m.keras"), "dataset": str(tmp_path / "colours.npz")}

    np.savez(tmp_path / "colours.npz", **np.load(job["dataset"]), class_names=["red", "green", "blue"])
    assert rk.class_names(Run(named("cat", "dog")).job.snapshot) == ("red", "green", "blue")
    with pytest.raises(ValueError, match="no class named 'green'"):
        Run(named("red", "gren", "blue"))


def test_the_name_of_an_imagenet_network_is_not_taken_for_one_of_ours(job):
    with pytest.raises(ValueError, match="resnet50 is the name of an ImageNet network"):
        Run(job | {"model": "resnet50"})


def test_a_run_stored_in_format_2_resumes_and_its_model_gives_its_stored_logits(tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(STORED / "run_v2", tmp_path / "stored"))
    model = keras.saving.load_model("run/model.keras")
    with np.load("expected.npz") as expected:
        np.testing.assert_allclose(model(expected["images"]), expected["logits"], atol=1e-3)
    assert provenance.of(model).epsilon == 8 / 255
    shutil.copy(STORED / "run_v1" / "data.npz", "data.npz")
    before, observer = history_in(Path("run")), Interrupter()
    Run(read_config("run")["choices"], "run").train(observer=observer)
    assert observer.steps == list(range(22, 41))
    assert history_in(Path("run"))[:1] == before
    assert history_in(Path("run"))[-1]["val_clean_accuracy"] > 0.9


@pytest.mark.parametrize(
    ("first_epoch", "clean", "expected"),
    [
        (1, [0.80, 0.78], True),
        (1, [0.80, 0.76], False),
        (1, [0.80, 0.78, 0.76], False),  # Small falls do not add up unseen.
        (0, [0.80, 0.79], False),  # A user's model is never traded for a worse one.
        (0, [0.80, 0.82, 0.79], False),
        (0, [0.80, 0.83, 0.81], True),
    ],
)
def test_the_later_epoch_is_kept_unless_it_is_worse_beyond_sampling_error(first_epoch, clean, expected):
    row = {"ramping": 0, "val_certified_accuracy": None, "val_robust_accuracy": 0.4}
    history = [row | {"epoch": n, "val_clean_accuracy": each} for n, each in enumerate(clean, first_epoch)]
    assert validation.last_is_best(history, standard_error=0.03) == expected


def test_a_constant_model_is_never_the_best_and_stops_the_run_if_it_lasts():
    row = {"epoch": 1, "step": 500, "ramping": 0, "val_certified_accuracy": None}
    constant = row | {"constant": 1, "val_clean_accuracy": 0.5, "val_robust_accuracy": 0.5}
    learnt = row | {"constant": 0, "val_clean_accuracy": 0.9, "val_robust_accuracy": 0.01, "ramping": 1}
    assert not validation.last_is_best([learnt, constant], 0.05)
    assert validation.last_is_best([constant, learnt], 0.05)
    validation.require_several_classes([constant] * 5 + [learnt, constant])
    with pytest.raises(validation.TrainingFailed, match="collapsed to one class"):
        validation.require_several_classes([learnt] + [constant] * 6)


def test_the_model_that_trains_for_minutes_is_checked_against_keras(job, tmp_path, scripted, monkeypatch):
    checked = []
    scripted((0.5, 0.5))
    monkeypatch.setattr("roboc_keras.runs.timing._affordable_steps", lambda *_: 4)
    monkeypatch.setattr("roboc_keras.forward.agrees", lambda model, *_, **__: checked.append(model) or True)
    run = Run({name: value for name, value in job.items() if name != "epochs"} | {"minutes": 1}, tmp_path)
    run.train(observer=Interrupter())
    assert any(model is run.trainer.classifier for model in checked)
