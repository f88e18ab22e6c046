"""Flags to settings, before TensorFlow loads; then one evaluation into one folder."""

import re
from pathlib import Path
from typing import Any

from absl import flags

from roboc_cli import startup
from roboc_cli.startup import PRETRAINED, load_tensorflow, output_folder, run_script

USAGE = """Find out how robust a classifier is: certificates prove a floor, and attacks give a ceiling.

  python evaluate.py --model=runs/fashion
  python evaluate.py --model=pretrained:fashion_mnist --examples=1000 --epsilon=0.1,0.2,0.3
  python evaluate.py --model=model.keras --dataset=photos --epsilon=8/255 --attacks=pgd20,square
  python evaluate.py --model=my_file.py:build --dataset=photos --image_size=224
  python evaluate.py --model=int8.tflite --surrogate=model.keras --dataset=photos

It writes report.html, report.json, examples.csv and adversarial.npz. If stopped, the same command carries on.
"""
# The library holds these too, but importing it would load TensorFlow. A test keeps the two equal.
SUITES = ("default", "autoattack", "paper")
ATTACKS = (
    *("fgsm", "pgd", "slide", "dense-pgd", "deepfool", "carlini-wagner"),
    *("apgd-ce", "apgd-dlr", "apgd-t", "fab-t", "square", "cleverhans-fgm", "cleverhans-pgd"),
)
_MODELS = "a run folder, pretrained:NAME, .keras, .h5, .tflite, .onnx, a SavedModel, or FILE.py:FUNCTION"
_RUN_KEYS = (b'"format_version"', b'"finished"', b'"choices"', b'"settings"', b'"data_fingerprint"')


def run() -> None:
    values = _flags()
    run_script(USAGE, values, lambda: _main(values))


def _flags() -> flags.FlagValues:
    values = flags.FlagValues()
    own: dict[str, Any] = {"flag_values": values}
    flags.DEFINE_string("model", None, f"One of: {_MODELS}.", **own)
    flags.DEFINE_string("surrogate", None, "A similar model with gradients, if --model has none.", **own)
    flags.DEFINE_string("image_size", None, "Such as 224 or 48x64x3, if the model does not state it.", **own)
    flags.DEFINE_string("dataset", None, "A name, or a folder, .zip, .csv or .npz. A run has its own.", **own)
    flags.DEFINE_string("data_dir", None, "Where a named dataset is kept.", **own)
    flags.DEFINE_float("max_value", None, "The stored value that is white, such as 4095.", **own)
    flags.DEFINE_string("preprocess", None, "What the model takes: 0,255 or -1,1, imagenet or caffe.", **own)
    flags.DEFINE_list("class_names", None, "The data's class for each output of the model, in order.", **own)
    flags.DEFINE_string("norm", None, "linf, l2 or l1. By default the model's own, or else linf.", **own)
    flags.DEFINE_string(
        "epsilon", None, "Such as 8/255; several give a curve. By default the model's, or the paper's.", **own
    )
    flags.DEFINE_string(
        "attacks",
        "default",
        f"{', '.join(SUITES)}, or a list like pgd20,square of: {' '.join(ATTACKS)}.",
        **own,
    )
    flags.DEFINE_integer("examples", None, "Score only so many test images.", lower_bound=1, **own)
    flags.DEFINE_integer(
        "batch_size", None, "Images per pass; by default 64, or what fits in memory.", lower_bound=1, **own
    )
    flags.DEFINE_integer("seed", 0, "Seeds the attacks.", lower_bound=0, **own)
    flags.DEFINE_bool("attack_certified", False, "Attack certified examples too, to test the proofs.", **own)
    flags.DEFINE_string("output_dir", None, "By default a new folder in the run, or in reports/.", **own)
    flags.DEFINE_bool("overwrite", False, "Replace a finished report.", **own)
    return values


def _main(values: flags.FlagValues) -> None:
    norm = None if values.norm is None else startup.norm(values.norm)
    epsilons = [] if values.epsilon is None else startup.epsilons(values.epsilon, norm)
    preprocess = None if values.preprocess is None else startup.preprocess(values.preprocess)
    size = None if values.image_size is None else startup.image_size(values.image_size, channels=True)
    attacks = _attacks(values.attacks)
    if attacks == "paper" and len(epsilons) > 1:
        raise ValueError("--attacks=paper takes one --epsilon. For a curve, use another suite.")
    run_folder = _check_paths(values)
    load_tensorflow()

    from roboc_cli.evaluation_job import Job

    parsed = {
        "norm": norm,
        "epsilon": epsilons,
        "preprocess": preprocess,
        "attacks": attacks,
        "image_size": size,
    }
    chosen: dict[str, Any] = values.flag_values_dict() | parsed
    Job(**chosen, run_folder=run_folder).run()


def _attacks(text: str) -> str:
    names = [name.strip() for name in text.lower().split(",")]
    unknown = [name for name in names if re.sub(r"\d+$", "", name) not in ATTACKS]
    if unknown and (len(names) > 1 or names[0] not in SUITES):
        raise ValueError(
            f"--attacks must be one suite ({', '.join(SUITES)}) or a list from {', '.join(ATTACKS)}, "
            f"but holds {unknown[0]!r}."
        )
    return ",".join(names)


def _check_paths(values: flags.FlagValues) -> Path | None:
    """Returns the run folder that the model belongs to, if there is one."""
    if not values.model:
        raise ValueError(f"--model is needed: {_MODELS}.")
    run_folder = None
    if not values.model.startswith(PRETRAINED):
        model = _existing(values.model, "model")
        run_folder = _run_folder(model)
        if run_folder is None and not values.dataset:
            raise ValueError(f"{model} is not a run folder, so --dataset is needed.")
    if values.surrogate is not None and not values.surrogate.startswith(PRETRAINED):
        _existing(values.surrogate, "surrogate")
    dataset = Path(values.dataset or "").expanduser()
    # A bare word, or `name/config`, may be the name of a dataset.
    is_file = dataset.suffix.lower() in (".npz", ".zip", ".csv", ".tsv")
    is_path = is_file or dataset.is_absolute() or (values.dataset or "").startswith(".")
    if is_path and not dataset.exists():
        raise ValueError(f"--dataset: there is nothing at {dataset}.")
    output_folder(values.output_dir)
    return run_folder


def _existing(text: str, flag: str) -> Path:
    path = Path(re.sub(r"(?<=\.py):\w+$", "", text)).expanduser()
    if not text or not path.exists():
        raise ValueError(f"--{flag}: there is nothing at {path if text else 'an empty path'}.")
    return path


def _run_folder(model: Path) -> Path | None:
    if model.parent.name == "saved_model" and model.name.isdecimal():
        model = model.parent
    if model.name in ("saved_model", "model.keras"):
        model = model.parent
    config = model / "config.json"
    if not config.is_file():
        return None
    # Other tools write a config.json too. Ours counts even if damaged: it may say which images trained.
    content = config.read_bytes()
    is_ours = sum(key in content for key in _RUN_KEYS) >= 3 or any(model.glob("checkpoints/step-*.npz"))
    return model if is_ours else None
