"""Flags to settings, before TensorFlow loads; then one evaluation into one folder."""

import math
import re
from pathlib import Path
from typing import Any

from absl import flags

from roboc_cli import model_flags, startup
from roboc_cli.model_flags import ModelFlags
from roboc_cli.startup import PRETRAINED, load_tensorflow, output_folder, run_script

USAGE = """Find out how robust a classifier is: certificates prove a floor, and attacks give a ceiling.

  python evaluate.py --model=runs/fashion --prove=10 --min_robust_accuracy=0.4
  python evaluate.py --model=pretrained:fashion_mnist --examples=1000 --radii
  python evaluate.py --model=new.keras --compare=old.keras --dataset=photos --epsilon=8/255
  python evaluate.py --model=my_file.py:build --dataset=photos --image_size=224
  python evaluate.py --model=int8.tflite --surrogate=model.keras --dataset=photos

It writes report.html, report.json, examples.csv and adversarial.npz. If stopped, the same command carries on.
"""
BELOW_MINIMUM = 3
"""The exit status of a model that fails `--min_robust_accuracy`."""
# The library holds these too, but importing it would load TensorFlow. A test keeps the two equal.
SUITES = ("default", "autoattack", "paper")
ATTACKS = (
    *("fgsm", "pgd", "slide", "dense-pgd", "deepfool", "carlini-wagner"),
    *("apgd-ce", "apgd-dlr", "apgd-t", "fab-t", "square", "cleverhans-fgm", "cleverhans-pgd"),
)


def run() -> None:
    values = _flags()
    run_script(USAGE, values, lambda: _main(values))


def _flags() -> flags.FlagValues:
    values = flags.FlagValues()
    own: dict[str, Any] = {"flag_values": values}
    model_flags.define(values)
    flags.DEFINE_string(
        "epsilon", None, "Such as 8/255; several give a curve. By default the model's, or the paper's.", **own
    )
    flags.DEFINE_string("dataset", None, "A name, or a folder, .zip, .csv or .npz. A run has its own.", **own)
    flags.DEFINE_string("data_dir", None, "Where a named dataset is kept.", **own)
    flags.DEFINE_integer("examples", None, "Score only so many test images.", lower_bound=1, **own)
    flags.DEFINE_string("surrogate", None, "A similar model with gradients, if --model has none.", **own)
    flags.DEFINE_string(
        "attacks",
        "default",
        f"{', '.join(SUITES)}, or a list like pgd20,square of: {' '.join(ATTACKS)}.",
        **own,
    )
    flags.DEFINE_float("prove", 0, "Seconds of branching, to prove or break each open example.", **own)
    flags.DEFINE_bool(
        "radii", False, "Find each example's largest proved and smallest broken epsilon.", **own
    )
    flags.DEFINE_float("min_robust_accuracy", None, "Exit with status 3 below this, such as 0.4.", **own)
    flags.DEFINE_string("compare", None, "Another model, to be scored on the same images.", **own)
    flags.DEFINE_string("compare_preprocess", None, "As --preprocess, for that model.", **own)
    flags.DEFINE_list("compare_class_names", None, "As --class_names, for that model.", **own)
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
    attacks = _attacks(values.attacks)
    if attacks == "paper" and len(epsilons) > 1:
        raise ValueError("--attacks=paper takes one --epsilon. For a curve, use another suite.")
    if not 0 <= values.prove < math.inf:
        raise ValueError(
            f"--prove must be the seconds for each open example, such as 10, not {values.prove:g}."
        )
    minimum = values.min_robust_accuracy
    if minimum is not None and not 0 <= minimum <= 1:
        raise ValueError(f"--min_robust_accuracy must be from 0 to 1, such as 0.4 for 40%, not {minimum:g}.")
    models = _models(values)
    _check_paths(values)
    load_tensorflow()

    from roboc_cli.evaluation_job import Job

    parsed = {"norm": norm, "epsilon": epsilons, "attacks": attacks, **models}
    chosen: dict[str, Any] = values.flag_values_dict() | parsed
    accuracy = Job(**{name: chosen[name] for name in Job.__dataclass_fields__}).run().robust_accuracy
    if minimum is not None and accuracy < minimum:
        message = f"Failed: the robust accuracy, {accuracy:.6g}, is below --min_robust_accuracy={minimum:g}."
        startup.fail(message, BELOW_MINIMUM)


def _attacks(text: str) -> str:
    names = [name.strip() for name in text.lower().split(",")]
    unknown = [name for name in names if re.sub(r"\d+$", "", name) not in ATTACKS]
    if unknown and (len(names) > 1 or names[0] not in SUITES):
        raise ValueError(
            f"--attacks must be one suite ({', '.join(SUITES)}) or a list from {', '.join(ATTACKS)}, "
            f"but holds {unknown[0]!r}."
        )
    return ",".join(names)


def _models(values: flags.FlagValues) -> dict[str, ModelFlags]:
    model = ModelFlags.parse("model", values.model, values.preprocess, values.class_names, values.image_size)
    if not (model.run_folder or model.name.startswith(PRETRAINED) or values.dataset):
        raise ValueError(f"{model.name} is not a run folder, so --dataset is needed.")
    models = {"model": model}
    if values.surrogate is not None:
        models["surrogate"] = ModelFlags.parse("surrogate", values.surrogate)
    details = (values.compare_preprocess, values.compare_class_names)
    if values.compare is not None or any(details):
        models["compare"] = ModelFlags.parse("compare", values.compare, *details)
    return models


def _check_paths(values: flags.FlagValues) -> None:
    dataset = Path(values.dataset or "").expanduser()
    # A bare word, or `name/config`, may be the name of a dataset.
    is_file = dataset.suffix.lower() in (".npz", ".zip", ".csv", ".tsv")
    is_path = is_file or dataset.is_absolute() or (values.dataset or "").startswith(".")
    if is_path and not dataset.exists():
        raise ValueError(f"--dataset: there is nothing at {dataset}.")
    output_folder(values.output_dir)
