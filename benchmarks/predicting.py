"""The whole of `predict.py`, start-up included, beside the usual Keras script on the same model and files."""

import tempfile
from functools import partial
from pathlib import Path

from benchmarks import timing
from benchmarks.loading import write_folders
from benchmarks.startup import python

KERAS_SCRIPT = """
import sys, keras, roboc_keras
model = roboc_keras.models.pretrained("cifar10")
files = keras.utils.image_dataset_from_directory(sys.argv[1], None, image_size=(32, 32), shuffle=False)
for path, logits in zip(files.file_paths, model.predict(files.map(lambda images: images / 255), verbose=0)):
    print(path, logits.argmax())
"""


def compare(count: int, size: tuple[int, int]) -> None:
    with tempfile.TemporaryDirectory() as folder:
        write_folders(Path(folder), count, size, distinct=min(count, 20))
        ours = partial(python, "predict.py", "--model=pretrained:cifar10", folder)
        jobs = {
            timing.OURS: partial(ours, "--nocertify"),
            "Keras": partial(python, "-c", KERAS_SCRIPT, folder),
            "certifying": ours,
        }
        times = timing.race(jobs, rounds=1)
    certifying = timing.duration(times.pop("certifying"))
    timing.row(f"{count:,} JPEGs of {size[0]}×{size[1]}", times, certifying)


if __name__ == "__main__":
    timing.header("Ours, with certificates")
    compare(10, (32, 32))
    compare(5000, (32, 32))
    compare(500, (1600, 1200))
