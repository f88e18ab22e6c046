"""What the scripts do around their work: parse flags, load TensorFlow quietly, report errors in a line."""

import math
import os
import re
import sys
import tempfile
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import NoReturn

from absl import flags

PRETRAINED = "pretrained:"
_NORMS = {"inf": "linf", "infinity": "linf", "∞": "linf", "2": "l2", "1": "l1"}


def run_script(
    usage: str,
    values: flags.FlagValues,
    main: Callable[..., None],
    *,
    takes_paths: bool = False,
    resumes: bool = True,
) -> None:
    """Parse the command line into `values`, and call `main` with the other arguments if it `takes_paths`.

    Set ROBOC_DEBUG=1 to see tracebacks and logs.
    """
    for stream in (sys.stdout, sys.stderr):
        stream.reconfigure(errors="replace", line_buffering=True)  # type: ignore[union-attr]
    if {"-h", "--help"} & set(sys.argv[1:]):
        # In one write, so that `--help | head` cannot close the pipe half-way.
        sys.stdout.write(usage + "\n" + "".join(_describe(values[name]) + "\n" for name in values))
        return
    warnings.formatwarning = lambda message, *_, **__: f"Warning: {message}\n"
    try:
        if (paths := values(sys.argv)[1:]) and not takes_paths:
            raise ValueError(f"Unexpected argument {paths[0]!r}. Flags look like --name=value; see --help.")
        if repeated := [name for name in values if values[name].present > 1]:
            raise ValueError(f"--{repeated[0]} is given more than once. Keep the one that you mean.")
        main(*paths)
    except KeyboardInterrupt:
        fail("Interrupted." + resumes * " Type the same command to carry on.", status=130)
    except BrokenPipeError:  # The reader, such as `head`, has had enough. Python would complain as it exits.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        sys.exit(141)
    except (flags.Error, ValueError, OSError, ArithmeticError) as error:
        if _debugging():
            raise
        fail(f"Error: {error}", status=1)


def fraction(text: str, flag: str) -> float:
    """The value of a flag written as `0.3` or `8/255`."""
    numerator, slash, denominator = text.partition("/")
    try:
        value = float(numerator) / (float(denominator) if slash else 1)
    except ValueError, ZeroDivisionError:
        value = math.nan
    if not 0 <= value < math.inf:
        raise ValueError(f"--{flag} must be a number of at least 0, such as 0.3 or 8/255, not {text!r}.")
    return value


def norm(text: str) -> str:
    """The value of `--norm`: "linf", "l2" or "l1", however it is spelt."""
    order = re.sub(r"^l[-_ ]?", "", text.strip().lower())
    if order not in _NORMS:
        raise ValueError(f"--norm must be linf, l2 or l1, not {text!r}.")
    return _NORMS[order]


def epsilon(text: str, norm: str | None) -> float:
    """The value of `--epsilon`. `norm` is None while it is not known."""
    value = fraction(text, "epsilon")
    if norm == "linf" and value > 1:
        raise ValueError(
            f"--epsilon is in pixel units of [0, 1], so {value:g} covers every image. "
            f"Did you mean {value:g}/255?"
        )
    return value


def epsilons(text: str, norm: str | None) -> list[float]:
    """The values of an `--epsilon` that may list several, in rising order."""
    if decimal_comma := re.fullmatch(r"0,(\d+)", text.strip()):
        digits = decimal_comma[1]
        raise ValueError(f"--epsilon={text} is ambiguous. Write 0.{digits}, or 0.0,{digits} for two values.")
    return sorted({epsilon(part, norm) for part in text.split(",")})


def preprocess(text: str) -> str | tuple[float, float]:
    """The value of `--preprocess`, as `adapt` takes it: a name, or a range such as `0,255`."""
    if (name := text.strip().lower()) in ("imagenet", "caffe") or name.startswith("mean="):
        return name
    with suppress(ValueError):
        low, high = map(float, text.strip("()[] ").split(","))
        if -math.inf < low < high < math.inf:
            return low, high
    raise ValueError(
        "--preprocess must be a range such as 0,255 or -1,1, or imagenet, caffe or mean=...,std=..., "
        f"not {text!r}."
    )


def image_size(text: str, *, channels: bool = False) -> tuple[int, ...]:
    """The value of `--image_size`: `(height, width)`, followed by the channels where those may be given."""
    sizes = re.fullmatch(r"([1-9]\d*)(?:[x×,]([1-9]\d*)(?:[x×,]([13]))?)?", text.strip())
    if not sizes or (sizes[3] and not channels):
        more = ", or 48x64x3 with 1 or 3 channels" if channels else ""
        raise ValueError(f"--image_size must look like 64 or 48x64{more}, not {text!r}.")
    return tuple(int(size) for size in (sizes[1], sizes[2] or sizes[1], sizes[3]) if size)


def output_folder(text: str | None) -> Path | None:
    """The value of `--output_dir`, which need not exist yet."""
    folder = Path(text).expanduser() if text else None
    if folder and any(path.is_file() for path in (folder, *folder.parents)):
        raise ValueError(f"--output_dir must be a folder, but {text} is a file or lies under one.")
    return folder


def load_tensorflow() -> None:
    """Import TensorFlow with oneDNN on, its logs off, and GPU memory taken as needed. It reads these once."""
    os.environ["KERAS_BACKEND"] = "tensorflow"
    # TensorFlow leaves oneDNN off on some processors where it is 1.4 to 1.7 times faster.
    os.environ.setdefault("TF_ENABLE_ONEDNN_OPTS", "1")
    # Otherwise TensorFlow takes nearly all the memory of every GPU, and a second process finds none.
    os.environ.setdefault("TF_FORCE_GPU_ALLOW_GROWTH", "true")
    if _debugging():
        return
    os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")
    os.environ.setdefault("GRPC_VERBOSITY", "NONE")
    with _native_stderr_discarded():
        import tensorflow as tf

        tf.config.list_physical_devices()
    tf.get_logger().setLevel("ERROR")


@contextmanager
def _native_stderr_discarded() -> Iterator[None]:
    """TensorFlow's C++ code prints a banner before it reads its log level."""
    original = os.dup(2)
    with tempfile.TemporaryFile() as sink:
        os.dup2(sink.fileno(), 2)
        try:
            yield
        finally:
            os.dup2(original, 2)
            os.close(original)


def _debugging() -> bool:
    return bool(os.environ.get("ROBOC_DEBUG"))


def _describe(flag: flags.Flag) -> str:
    default = "" if flag.default in (None, False) else f" (default: {flag.default})"
    return f"  --{flag.name:<21}{flag.help}{default}"


def fail(message: str, status: int) -> NoReturn:
    print(" ".join(message.split()), file=sys.stderr)
    sys.exit(status)
