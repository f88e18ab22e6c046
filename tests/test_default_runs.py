"""Whole runs of the default recipe, on data that it has to fit itself to."""

import signal
import time

import numpy as np
import pytest

import roboc_keras as rk
from roboc_keras.data.sampling import even_sample
from roboc_keras.runs import Observer, Run, read_config, timing, validation
from roboc_keras.runs.job import Material
from roboc_keras.runs.splits import TrainingSet
from roboc_keras.training import ShiftAndFlip, balance
from tests.runs_support import weights_in

SIZES = [300, 60, 12]


@pytest.fixture(scope="module")
def uneven(tmp_path_factory):
    """Three colours under noise, in very uneven numbers."""
    labels = np.repeat([0, 1, 2], SIZES)
    images = 0.3 * np.eye(3)[labels, None, None] + 0.7 * np.random.RandomState(0).rand(len(labels), 8, 8, 3)
    path = tmp_path_factory.mktemp("uneven") / "colours.npz"
    np.savez(path, x_train=(255 * images).astype(np.uint8), y_train=labels)
    return {"dataset": str(path), "width": 16}


class StopAt(Observer):
    def __init__(self, step):
        self.step = step

    def stepped(self, run):
        if run.progress.step == self.step:
            signal.raise_signal(signal.SIGINT)


def test_minutes_are_settled_once_and_the_run_learns_every_class(uneven, tmp_path, monkeypatch):
    monkeypatch.setattr(timing, "_affordable_steps", lambda *_: 65)
    unbroken = Run(uneven | {"minutes": 1}, tmp_path / "unbroken")
    unbroken.train()
    with pytest.raises(KeyboardInterrupt):
        Run(uneven | {"minutes": 1}, tmp_path / "stopped").train(observer=StopAt(33))
    monkeypatch.delattr(timing, "fitted")
    Run(uneven | {"minutes": 1}, tmp_path / "stopped").train()
    np.testing.assert_array_equal(weights_in(tmp_path / "stopped"), weights_in(tmp_path / "unbroken"))

    config = read_config(tmp_path / "stopped")
    assert (config["settings"]["total_steps"], config["settings"]["epochs"]) == (65, 7)
    assert (unbroken.progress.step, config["ignored_classes"]) == (65, [])
    assert config["best"]["weakest_class_accuracy"] > 0.9


@pytest.mark.parametrize(("minutes", "steps"), [(1, 980), (10, 11_000)])
def test_the_steps_fill_the_time_that_is_left(uneven, monkeypatch, minutes, steps):
    monkeypatch.setattr(timing, "_time_training", lambda *_: (1.0, 0.04))
    monkeypatch.setattr(timing, "_time_validation", lambda _: 1.0)
    run = Run(uneven | {"minutes": minutes})
    settings = timing.fitted(run.job, run.cluster, time.monotonic(), keep_width=True)
    assert settings.total_steps == pytest.approx(steps, rel=0.06)


def test_a_time_too_short_for_one_step_is_refused(uneven, tmp_path):
    with pytest.raises(ValueError, match="`minutes` is too short"):
        Run(uneven | {"minutes": 0.001}, tmp_path).train()


def test_a_model_that_ignores_classes_is_found_out(uneven):
    job = Run(uneven).job
    projection, centers = job.snapshot.layers[-2], job.snapshot.layers[-1].kernel.numpy()
    projection.bias.assign(centers[:, 0])
    with pytest.raises(validation.TrainingFailed, match="one class"):
        job.ignored_classes(step=100)
    assert job.ignored_classes(step=1) == [1, 2]  # A trial run of a few steps still ends.
    sample = job.images.sample(100)
    direction = np.random.default_rng(0).normal(size=projection.kernel.shape[0])
    projection.set_weights([np.outer(direction, centers[:, 0] - centers[:, 1]), -centers[:, 2]])
    margins = job.validator.logits(sample)[:, 0]
    projection.bias.assign_sub(np.median(margins) / 100 * (centers[:, 0] - centers[:, 1]))
    assert job.ignored_classes(step=1) == [2]


@pytest.mark.parametrize("seed", range(10))
def test_every_class_is_trained_and_validated(seed):
    random = np.random.default_rng(seed)
    labels = random.permutation(np.repeat(np.arange(30), 2 + random.lognormal(2, 2, 30).astype(int)))
    images = np.arange(len(labels), dtype=np.float32).reshape(-1, 1, 1, 1)
    dataset = rk.data.Dataset("any", rk.data.Split(images, labels), None, None, 30)
    whole, part = TrainingSet(dataset, None), TrainingSet(dataset, 40)
    assert set(whole.labels) == set(whole.validation.labels) == set(part.labels) == set(range(30))
    assert sorted([*whole[np.arange(len(whole))].ravel(), *whole.validation.images.ravel()]) == list(
        images.ravel()
    )


def test_large_images_are_reduced_before_their_augmentation_is_chosen(tmp_path, monkeypatch):
    def halved(wanted, images, labels):
        assert (wanted.padding, images.shape) == (4, (18, 65, 65, 1))
        return ShiftAndFlip(2, wanted.flip)

    monkeypatch.setattr("roboc_keras.runs.job.safe_moves", halved)
    images = np.random.default_rng(0).integers(256, size=(22, 260, 260), dtype=np.uint8)
    np.savez(
        tmp_path / "large.npz",
        x_train=images[:20],
        y_train=np.arange(20) % 2,
        x_test=images[20:],
        y_test=[0, 1],
    )
    assert Material({"dataset": tmp_path / "large.npz"}).safe_moves(ShiftAndFlip(16)) == ShiftAndFlip(8)


def test_too_few_images_are_refused_before_training():
    dataset = rk.data.Dataset("ten", rk.data.Split(np.zeros((10, 4, 4, 1)), np.arange(10) % 2), None, None, 2)
    with pytest.raises(ValueError, match="10 training images, too few"):
        TrainingSet(dataset, None)


def test_means_and_samples_treat_classes_alike():
    labels = np.array([0, 0, 0, 0, 3, 0, 1, 1])
    assert balance.class_mean(labels == 0, labels) == pytest.approx(1 / 3)
    assert list(even_sample(labels, 5)) == [0, 1, 4, 6, 7]
