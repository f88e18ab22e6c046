"""Calling a model without leaving a trace in it."""

import contextlib
from collections.abc import Iterable, Iterator

import keras
import numpy as np


@contextlib.contextmanager
def restored(variables: Iterable[keras.Variable]) -> Iterator[list[keras.Variable]]:
    """Undo what the block assigns to `variables`. Afterwards, the yielded list holds the changed ones."""
    saved = [(variable, keras.ops.convert_to_numpy(variable)) for variable in variables]
    changed: list[keras.Variable] = []
    try:
        yield changed
    finally:
        for variable, before in saved:
            after = keras.ops.convert_to_numpy(variable)
            # The bytes settle it where NaN makes a value differ from itself.
            if not np.array_equal(before, after) and before.tobytes() != after.tobytes():
                variable.assign(before)
                changed.append(variable)
