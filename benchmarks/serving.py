"""Latency of our SavedModel beside that of Keras's own `model.export`, on the same weights."""

import argparse
import io
import statistics
import tempfile
import time
from functools import partial
from pathlib import Path

from roboc_cli.startup import load_tensorflow


def median_milliseconds(calls, seconds):
    """The calls take turns, so that a busy spell of the machine slows them alike."""
    for call in calls:
        call(), call()
    times = [[] for _ in calls]
    end = time.perf_counter() + seconds
    while len(times[0]) < 3 or time.perf_counter() < end:
        for call, record in zip(calls, times, strict=True):
            start = time.perf_counter()
            call()
            record.append(time.perf_counter() - start)
    return [1000 * statistics.median(record) for record in times]


def png(image):
    from PIL import Image

    buffer = io.BytesIO()
    Image.fromarray(image[..., 0]).save(buffer, "PNG")
    return buffer.getvalue()


def compare(name, folder, seconds):
    import tensorflow as tf

    import roboc_keras as rk

    levels = rk.data.load("fashion_mnist_sample", splits=["test"]).test.images
    classifier = getattr(rk.models, name)((28, 28, 1), classes=10)
    classifier(rk.data.as_pixels(levels[:1]))
    classifier.export(str(folder / "keras"), verbose=False)
    theirs = tf.saved_model.load(str(folder / "keras"))
    ours = tf.saved_model.load(str(rk.export(classifier, folder / "ours")))
    for batch in (1, 256):
        images = tf.constant(rk.data.as_pixels(levels[:batch]))
        jobs = [
            (theirs.signatures["serving_default"], images),
            (ours.signatures["serving_default"], images),
            (ours.signatures["serving_bytes"], tf.constant([png(image) for image in levels[:batch]])),
        ]
        # By keyword: a signature called by position first fails, slowly, and then tries again.
        calls = [partial(job, **dict.fromkeys(job.structured_input_signature[1], x)) for job, x in jobs]
        keras_ms, default_ms, bytes_ms = median_milliseconds(calls, seconds)
        ratio = keras_ms / default_ms
        print(f"| {name} | {batch} | {keras_ms:.2f} | {default_ms:.2f} | {ratio:.2f}× | {bytes_ms:.2f} |")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--models", default="small_cnn,strided_cnn", help="names in roboc_keras.models")
    parser.add_argument("--seconds", type=float, default=2, help="time to spend on each row")
    options = parser.parse_args()
    load_tensorflow()
    print("| Model | Batch | `model.export`, ms | `serving_default`, ms | Speed-up | `serving_bytes`, ms |")
    print("|---|---|---|---|---|---|")
    for name in options.models.split(","):
        with tempfile.TemporaryDirectory() as folder:
            compare(name, Path(folder), options.seconds)


if __name__ == "__main__":
    main()
