"""The flags that name a model, checked before TensorFlow loads."""

import dataclasses
import re
from pathlib import Path
from typing import Self

from absl import flags

from roboc_cli import startup
from roboc_cli.startup import PRETRAINED

_MODELS = "a run folder, pretrained:NAME, .keras, .h5, .tflite, .onnx, a SavedModel, or FILE.py:FUNCTION"
_RUN_KEYS = (b'"format_version"', b'"finished"', b'"choices"', b'"settings"', b'"data_fingerprint"')


def define(values: flags.FlagValues) -> None:
    """The flags that `evaluate.py` and `predict.py` share."""
    for name, meaning in {
        "model": f"One of: {_MODELS}.",
        "image_size": "Such as 224 or 48x64x3, if the model does not state it.",
        "preprocess": "What the model takes: 0,255 or -1,1, imagenet, caffe, or mean=...,std=...",
        "norm": "linf, l2 or l1. By default the model's own, or else linf.",
    }.items():
        flags.DEFINE_string(name, None, meaning, flag_values=values)
    flags.DEFINE_list(
        "class_names", None, "The class of each output of the model, in order.", flag_values=values
    )
    flags.DEFINE_float("max_value", None, "The stored value that is white, such as 4095.", flag_values=values)


@dataclasses.dataclass(frozen=True)
class ModelFlags:
    """`name` is as it was typed. `run_folder` is the run that the model lies in, if there is one."""

    name: str
    run_folder: Path | None
    preprocess: str | tuple[float, float] | None = None
    class_names: list[str] | None = None
    image_size: tuple[int, ...] | None = None

    @classmethod
    def parse(
        cls,
        flag: str,
        name: str | None,
        preprocess: str | None = None,
        class_names: list[str] | None = None,
        image_size: str | None = None,
    ) -> Self:
        pixels = None if preprocess is None else startup.preprocess(preprocess)
        size = None if image_size is None else startup.image_size(image_size, channels=True)
        if name is None:
            raise ValueError(f"--{flag} is needed: {_MODELS}.")
        run_folder = None if name.startswith(PRETRAINED) else _run_folder(_existing(name, flag))
        return cls(name, run_folder, pixels, class_names, size)

    @property
    def path(self) -> Path:
        return Path(self.name.removeprefix(PRETRAINED)).expanduser().resolve()

    @property
    def short_name(self) -> str:
        """Conversions of one model often differ only in their suffix, so theirs is kept."""
        return self.path.stem if self.path.suffix == ".keras" or self.path.is_dir() else self.path.name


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
