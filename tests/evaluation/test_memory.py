import sys
from pathlib import Path

import keras
import numpy as np
import pytest

import roboc_keras as rk
from roboc_keras import arrays
from roboc_keras.evaluation.model_under_test import ModelUnderTest
from tests.evaluation.support import Apply, examples, linear

BALL = rk.Linf(0.02)
IMAGES, LABELS = examples()


@pytest.fixture
def little_memory(monkeypatch):
    monkeypatch.setattr(arrays, "MOST_IN_MEMORY", 1000)
    monkeypatch.setattr(arrays, "_BLOCK_BYTES", 500)


def test_images_on_disk_give_the_same_report(unbounded, tmp_path, request):
    def run():
        return rk.evaluate(unbounded, IMAGES, LABELS, [rk.Linf(0.01), BALL], attacks="apgd-ce5", batch_size=8)

    in_memory = run()
    request.getfixturevalue("little_memory")
    on_disk = run()
    on_disk.save(tmp_path)
    loaded = rk.Report.load(tmp_path)
    assert isinstance(on_disk.adversarial, np.memmap) and isinstance(loaded.adversarial, np.memmap)
    with np.load(tmp_path / "adversarial.npz") as saved:
        for images in (on_disk.adversarial, loaded.adversarial, saved["images"]):
            np.testing.assert_array_equal(images, in_memory.adversarial, strict=True)
    written = {"adversarial.npz", "examples.csv", "report.html", "report.json"}
    assert {path.name for path in tmp_path.iterdir()} == written


def test_rows_are_taken_in_blocks(little_memory):
    for rows in (np.arange(20), np.arange(1, 60, 2)):
        np.testing.assert_array_equal(arrays.take(IMAGES, rows), IMAGES[rows])


def test_a_copy_on_write_map_keeps_its_changes(little_memory, tmp_path):
    np.save(tmp_path / "images.npy", IMAGES)
    images = np.load(tmp_path / "images.npy", mmap_mode="c")
    images[:] = 0
    arrays.release(images)
    assert not images.any()


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_a_large_array_does_not_stay_in_memory(monkeypatch, tmp_path):
    def resident_pages():
        return int(Path("/proc/self/statm").read_text().split()[1])

    monkeypatch.setattr(arrays, "MOST_IN_MEMORY", 0)
    before, array = resident_pages(), arrays.allocate((100, 2**20), np.uint8, tmp_path)
    for block in arrays.blocks(np.asarray(array)):
        block[:] = 1
    assert (resident_pages() - before) * 4096 < array.nbytes / 4 and array.all()


def test_a_full_disk_is_said_at_once(tmp_path):
    with pytest.raises(OSError, match="GiB free"):
        arrays.allocate((10**9, 10**6), np.float32, tmp_path)


def test_the_default_batch_fits_the_images():
    def default_batch(side):
        layers = [keras.layers.Conv2D(32, 1), keras.layers.GlobalAveragePooling2D()]
        classifier = keras.Sequential([keras.Input((side, side, 3)), *layers])
        return ModelUnderTest(classifier, np.zeros((1, side, side, 3), np.float32), None).batch_size

    assert default_batch(8) == 64 and default_batch(512) <= 4


def test_a_lone_image_is_classified_as_a_pair():
    sizes = []
    classifier = linear(Apply(lambda images: sizes.append(images.shape[0]) or images))
    model = ModelUnderTest(classifier, IMAGES[:4], None)
    sizes.clear()
    assert model.predict(IMAGES[1:2]).tolist() == [LABELS[1]] and sizes == [2]
