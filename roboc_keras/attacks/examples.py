"""The examples that an attack works on."""

from collections.abc import Callable
from typing import Any, NamedTuple

Rows = Any
"""An array or tensor with one row per example, or a tuple or dictionary of them. A member may be None."""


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


def map_rows(function: Callable[..., Any], rows: Rows, *others: Rows) -> Rows:
    """Apply `function` to each array of `rows`, with the matching arrays of `others`. None stays None.

    It runs between every few steps of an attack, where the checks of `tf.nest` would take noticeable time.
    """
    if isinstance(rows, dict):
        return {name: map_rows(function, *(each[name] for each in (rows, *others))) for name in rows}
    if isinstance(rows, tuple):
        members = (map_rows(function, *each) for each in zip(rows, *others, strict=True))
        return getattr(rows, "_make", tuple)(members)
    return None if rows is None else function(rows, *others)


def take(rows: Rows, index: Any) -> Rows:
    """The examples that a NumPy `index` picks."""
    return map_rows(lambda values: values[index], rows)
