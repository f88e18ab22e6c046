"""The examples that an attack works on."""

from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar

import tensorflow as tf

Rows = Any
"""An array or tensor with one row per example, or a tuple or dictionary of them. A member may be None."""
_Rows = TypeVar("_Rows")


class Examples(NamedTuple):
    """Each field has one row per example: arrays outside a graph, and tensors inside one."""

    images: Any
    """The clean inputs, float32."""
    labels: Any
    """Their true classes, int32."""
    target: Any = None
    """The classes that the caller chose. If given, only a prediction of that class is a success."""
    start: Any = None
    """Points in the ball from which to carry on."""
    rival: Any = None
    """The wrong classes that the loss aims at in this run. Any wrong prediction is still a success."""


def map_rows(function: Callable[..., Any], rows: _Rows, *others: _Rows) -> _Rows:
    """Apply `function` to each array of `rows`, with the matching arrays of `others`. None stays None."""
    return tf.nest.map_structure(lambda *each: None if each[0] is None else function(*each), rows, *others)


def take(rows: _Rows, index: Any) -> _Rows:
    """The examples that a NumPy `index` picks."""
    return map_rows(lambda values: values[index], rows)
