"""True float32, and where bfloat16 is faster.

Left alone, a GPU cuts the factors of a float32 product to 10 bits (TensorFloat-32).
"""

import contextlib
import os
import threading
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import tensorflow as tf

_CHANNELS = 64
_FACTOR = np.float32(1 + 2.0**-11)
_LARGEST_ERROR = 2.0**-16


class _Switch:
    """The settings belong to the process, so the first thread in sets them and the last out resets them."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._users = 0
        self._undo = contextlib.ExitStack()

    def enter(self) -> None:
        with self._lock:
            self._users += 1
            if self._users > 1:
                return
            allow = tf.config.experimental.enable_tensor_float_32_execution
            self._undo.callback(allow, tf.config.experimental.tensor_float_32_execution_enabled())
            allow(False)
            options = tf.config.optimizer.get_experimental_options()
            if mixed := {name: on for name, on in options.items() if on and "mixed_precision" in name}:
                self._undo.callback(tf.config.optimizer.set_experimental_options, mixed)
                tf.config.optimizer.set_experimental_options(dict.fromkeys(mixed, False))

    def leave(self) -> None:
        with self._lock:
            self._users -= 1
            if not self._users:
                self._undo.close()


_SWITCH = _Switch()


@contextlib.contextmanager
def true_float32() -> Iterator[None]:
    """Within the block, float32 operations keep all their bits. It nests, and also serves as a decorator."""
    _SWITCH.enter()
    try:
        yield
    finally:
        _SWITCH.leave()


def bfloat16_is_faster() -> bool:
    """Whether models run on a processor that multiplies in bfloat16. Emulated, it is slower than float32."""
    if tf.config.get_visible_devices("GPU") or os.environ.get("TF_ENABLE_ONEDNN_OPTS") != "1":
        return False
    processor = Path("/proc/cpuinfo")
    features = set(processor.read_text().split()) if processor.exists() else set()
    return "amx_bf16" in features or {"AuthenticAMD", "avx512_bf16"} <= features


def products_are_exact(one: tf.Tensor | float = 1.0) -> tf.Tensor:
    """Whether a matrix product and a convolution keep all the bits of float32, on the machine that runs this.

    In a graph, pass a 1 that is computed from its inputs, so that no optimiser works the answer out earlier.
    """
    # The last bits of both factors are lost in TensorFloat-32, float16, bfloat16 and 8-bit integers.
    odd = np.arange(8 * 8 * _CHANNELS).reshape(1, 8, 8, _CHANNELS) % 1021 * 2 + 1
    values = np.float32(1 + 2.0**-12 * odd)
    identity = _FACTOR * np.eye(_CHANNELS, dtype=np.float32)
    images = one * tf.constant(values)
    results = [
        tf.reshape(tf.reshape(images, [-1, _CHANNELS]) @ identity, values.shape),
        tf.nn.conv2d(images, np.pad(identity[None, None], [(0, 1), (0, 1), (0, 0), (0, 0)]), 1, "SAME"),
    ]
    # The 1 comes off first, so that rounding the expected value too cannot hide an error.
    errors = [tf.abs(result - 1 - (values * _FACTOR - 1)) for result in results]
    return tf.reduce_max(errors) < _LARGEST_ERROR
