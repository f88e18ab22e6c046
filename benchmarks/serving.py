"""Latency of our SavedModel beside that of Keras's own `model.export`, on the same weights."""

import argparse
import tempfile
from functools import partial
from pathlib import Path

import tensorflow as tf

import roboc_keras as rk
from benchmarks import networks, timing


def compare(name: str, folder: Path) -> None:
    classifier = networks.built(name)
    classifier(networks.random_batch(classifier, 1)[0])
    classifier.export(str(folder / "keras"), verbose=False)
    theirs = tf.saved_model.load(str(folder / "keras"))
    ours = tf.saved_model.load(str(rk.export(classifier, folder / "ours")))
    for batch in (1, 256):
        images = tf.constant(networks.random_batch(classifier, batch)[0])
        files = tf.stack([tf.io.encode_png(tf.cast(255 * image, tf.uint8)) for image in images])
        jobs = {
            "`model.export`": (theirs.signatures["serving_default"], images),
            timing.OURS: (ours.signatures["serving_default"], images),
            "bytes": (ours.signatures["serving_bytes"], files),
        }
        # By keyword: a signature called by position first fails, slowly, and then tries again.
        calls = {
            label: partial(job, **dict.fromkeys(job.structured_input_signature[1], x))
            for label, (job, x) in jobs.items()
        }
        times = timing.race(calls, at_least=1)
        from_bytes = timing.duration(times.pop("bytes"))
        timing.row(f"{name}, batch {batch}", times, from_bytes)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    default = ["shipped", "small_cnn", "resnet32", "vgg"]
    parser.add_argument("--networks", nargs="+", choices=networks.NETWORKS, default=default)
    timing.header("Ours, from PNG bytes")
    for name in parser.parse_args().networks:
        with tempfile.TemporaryDirectory() as folder:
            compare(name, Path(folder))


if __name__ == "__main__":
    main()
