"""Counting the gradients that hold NaN or infinite entries, from inside an attack's graph."""

import contextlib
import contextvars
from collections.abc import Iterator

import tensorflow as tf

_COUNTER: contextvars.ContextVar[tf.Variable] = contextvars.ContextVar("nonfinite_gradients")


@contextlib.contextmanager
def counted_in(counter: tf.Variable) -> Iterator[None]:
    """Graphs that are traced in this block add to the int64 `counter` wherever they `note` a gradient."""
    token = _COUNTER.set(counter)
    try:
        yield
    finally:
        _COUNTER.reset(token)


def note(gradient: tf.Tensor) -> None:
    """Count `gradient` if any entry is not finite, which its sum shows in one pass."""
    if (counter := _COUNTER.get(None)) is not None:
        counter.assign_add(tf.cast(~tf.math.is_finite(tf.reduce_sum(gradient)), tf.int64), read_value=False)
