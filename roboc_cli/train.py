"""`train.py`: flags in, a run folder out."""

from pathlib import Path
from typing import Any

from absl import flags

from roboc_cli import startup

USAGE = """Train an image classifier that withstands adversarial inputs.

Usage: python train.py --dataset=fashion_mnist --alpha=0.3
Flags left unset take the recipe's value. Type the same command again to resume a stopped run.
"""
_HOW_TO_RUN = ("strategy", "precision", "output_dir", "overwrite")


def run() -> None:
    values = _define_flags()
    startup.run_script(USAGE, values, lambda: _main(values))


def _define_flags() -> flags.FlagValues:
    values = flags.FlagValues()

    def text(name: str, meaning: str) -> None:
        flags.DEFINE_string(name, None, meaning, flag_values=values)

    def one_of(name: str, options: str, meaning: str) -> None:
        flags.DEFINE_enum(name, None, options.split(), meaning, flag_values=values)

    def count(name: str, meaning: str, least: int = 1) -> None:
        flags.DEFINE_integer(name, None, meaning, least, 2**31 - 1, flag_values=values)

    def number(name: str, meaning: str, most: float | None = None) -> None:
        flags.DEFINE_float(name, None, meaning, 0.0, most, flag_values=values)

    text("dataset", "fashion_mnist, fashion_mnist_sample, mnist, a TFDS name, a folder or an .npz.")
    text("data_dir", "Where a named dataset, or its original archives, are kept.")
    text("image_size", "Resize images to this side, or to HEIGHTxWIDTH.")
    number("max_value", "The pixel value that stands for white, where the files leave it open.")
    count("train_examples", "Train on only this many images.")
    one_of("recipe", "fast certified paper", "fast (the default); certified, for proofs; or the paper's own.")
    text("method", "orthogonal (the default), or a baseline: standard, fgsm_at, pgd_at, alp, trades, mmc.")
    text("model", "wide_cnn, certified_cnn, strided_cnn, small_cnn, resnet32 (depth 6n + 2), or a .keras.")
    text("preprocess", "The pixels that your own model takes: 0,255 or -1,1 or imagenet or caffe.")
    count("width", "The size of wide_cnn or certified_cnn, in channels.")
    number("alpha", "The weight of clean images in the loss. 1 is clean training, and is not robust.", 1.0)
    number("beta", "The weight of the divergence in trades (6), or of the logit pairing in alp (0.5).")
    number("scale", "The length s of the class centres.")
    number("bound_weight", "The part of the robust loss that goes to interval bounds.", 1.0)
    text("norm", "The norm of the threat: linf (the default), l2 or l1.")
    text("epsilon", "The radius of the threat, for pixels in [0, 1], such as 0.3 or 8/255.")
    number("epsilon_factor", "Train at this many times --epsilon. Validation keeps to --epsilon.")
    count("steps", "Steps of the training attack.")
    text("step_size", "The length of each, in the units of --epsilon.")
    number("learning_rate", "The peak learning rate.")
    count("epochs", "Passes over the training images. The schedules stretch to fit.")
    number("minutes", "Fit the whole run to this time, in place of --epochs.")
    count("batch_size", "Images in a step, over all devices together.")
    flags.DEFINE_bool(
        "augment",
        None,
        "Shift and mirror images, or --noaugment. By default, what is safe.",
        flag_values=values,
    )
    count("seed", "Seeds all that is random; 0 by default.", least=0)
    one_of("strategy", "auto single mirrored multi_worker", "auto uses every GPU of this machine.")
    one_of("precision", "float32 bfloat16 float16", "Of training; by default the fastest.")
    text("output_dir", "The run folder; by default under runs/, named after the settings.")
    flags.DEFINE_bool("overwrite", False, "Replace another run in the run folder.", flag_values=values)
    return values


def _main(values: flags.FlagValues) -> None:
    choices, folder = _choices(values), startup.output_folder(values.output_dir)
    startup.load_tensorflow()
    import tensorflow as tf

    from roboc_cli.training_display import Display
    from roboc_keras.runs import Observer, Run

    training = Run(choices, folder, strategy=values.strategy or "auto", precision=values.precision)
    display = Display()
    try:
        training.train(
            overwrite=values.overwrite, observer=display if training.cluster.is_chief else Observer()
        )
    except (tf.errors.OpError, OSError) as error:
        reason = error.message.strip().splitlines()[-1] if isinstance(error, tf.errors.OpError) else error
        raise OSError(
            f"The run stopped: {reason}. Mend that, then type the same command to carry on."
        ) from error
    finally:
        display.close()
    if training.cluster.is_chief:
        display.summarise(training)


def _choices(values: flags.FlagValues) -> dict[str, Any]:
    """The settings that the user gave, checked as far as they can be without TensorFlow."""
    given: dict[str, Any] = {
        name: values[name].value for name in values if values[name].present and name not in _HOW_TO_RUN
    }
    if not given.get("dataset"):
        raise ValueError("Say what to train on, such as --dataset=fashion_mnist_sample. See --help.")
    if "norm" in given:
        given["norm"] = startup.norm(given["norm"])
    if "epsilon" in given:
        given["epsilon"] = startup.epsilon(given["epsilon"], given.get("norm", "linf"))
    if "step_size" in given:
        given["step_size"] = startup.fraction(given["step_size"], "step_size")
    if "preprocess" in given:
        given["preprocess"] = startup.preprocess(given["preprocess"])
    if "data_dir" in given:
        given["data_dir"] = str(Path(given["data_dir"]).expanduser().resolve())
    if "image_size" in given:
        given["image_size"] = startup.image_size(given["image_size"])
    return given
