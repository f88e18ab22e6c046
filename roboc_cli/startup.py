"""What both scripts do around their work: parse flags, load TensorFlow quietly, report errors in a line."""

import math
import os
import sys
import tempfile
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from fractions import Fraction
from pathlib import Path
from typing import NoReturn

from absl import flags


def run_script(usage: str, values: flags.FlagValues, main: Callable[[], None]) -> None:
    """Parse the command line into `values` and call `main`. Set ROBOC_DEBUG=1 to see tracebacks and logs."""
    for stream in (sys.stdout, sys.stderr):
        stream.reconfigure(errors="replace", line_buffering=True)  # type: ignore[union-attr]
    if {"-h", "--help"} & set(sys.argv[1:]):
        # In one write, so that `--help | head` cannot close the pipe half-way.
        sys.stdout.write(usage + "\n" + "".join(_describe(values[name]) + "\n" for name in values))
        return
    warnings.formatwarning = lambda message, *_, **__: f"Warning: {message}\n"
    try:
        if stray := values(sys.argv)[1:]:
            raise ValueError(f"Unexpected argument {stray[0]!r}. Flags look like --name=value; see --help.")
        main()
    except KeyboardInterrupt:
        _fail("Interrupted. Type the same command to carry on.", status=130)
    except (flags.Error, ValueError, OSError, ArithmeticError) as error:
        if _debugging():
            raise
        _fail(f"Error: {error}", status=1)


def fraction(text: str, flag: str) -> float:
    """The value of a flag written as `0.3` or `8/255`."""
    try:
        value = float(Fraction(text))
    except (ValueError, ArithmeticError):
        value = math.nan
    if not value >= 0:
        raise ValueError(f"--{flag} must be a number of at least 0, such as 0.3 or 8/255, not {text!r}.")
    return value


def output_folder(text: str | None) -> Path | None:
    """The value of `--output_dir`, which need not exist yet."""
    folder = Path(text).expanduser() if text else None
    if folder and any(path.is_file() for path in (folder, *folder.parents)):
        raise ValueError(f"--output_dir must be a folder, but {text} is a file or lies under one.")
    return folder


def load_tensorflow() -> None:
    """Import TensorFlow with oneDNN on and its logs off. Both are read once, at import."""
    os.environ["KERAS_BACKEND"] = "tensorflow"
    # TensorFlow leaves oneDNN off on some processors where it is 1.4 to 1.7 times faster.
    os.environ.setdefault("TF_ENABLE_ONEDNN_OPTS", "1")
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
    return f"  --{flag.name:<18}{flag.help}{default}"


def _fail(message: str, status: int) -> NoReturn:
    print(" ".join(message.split()), file=sys.stderr)
    sys.exit(status)
