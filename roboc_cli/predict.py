"""Flags to settings, before TensorFlow loads; then a line of CSV for each image file."""

import math

from absl import flags

from roboc_cli import model_flags, startup
from roboc_cli.model_flags import ModelFlags
from roboc_cli.startup import load_tensorflow, run_script

USAGE = """Classify image files, and the images in folders or zip archives.

  python predict.py --model=runs/flowers new_photos rose.jpg > predictions.csv
  python predict.py --model=pretrained:fashion_mnist --epsilon=0.1 shoe.png

It prints CSV: file, class, probability and, where bounds cover the model, certified.
A file that cannot be read is named on standard error, and the exit status is then 1.
"""


def run() -> None:
    values = flags.FlagValues()
    model_flags.define(values)
    flags.DEFINE_string("epsilon", None, "The radius to certify. By default the model's.", flag_values=values)
    flags.DEFINE_bool("certify", True, "--nocertify leaves the certificates out.", flag_values=values)
    run_script(USAGE, values, lambda *paths: _main(values, paths), takes_paths=True, resumes=False)


def _main(values: flags.FlagValues, paths: tuple[str, ...]) -> None:
    norm = None if values.norm is None else startup.norm(values.norm)
    epsilon = None if values.epsilon is None else startup.epsilon(values.epsilon, norm)
    if values.max_value is not None and not 0 < values.max_value < math.inf:
        raise ValueError(f"--max_value must be a positive number such as 4095, not {values.max_value:g}.")
    model = ModelFlags.parse("model", values.model, values.preprocess, values.class_names, values.image_size)
    if not paths or not all(paths):
        raise ValueError("Name the image files or folders to classify, after the flags.")
    load_tensorflow()

    from roboc_cli.prediction_job import Job

    if failures := Job(model, norm, epsilon, values.certify, values.max_value).run(paths):
        startup.fail(f"Error: {failures:,} file(s) could not be classified.", status=1)
