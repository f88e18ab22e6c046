"""The loop of every attack that stops early: compiled stretches of steps, between which examples leave."""

from collections.abc import Callable
from typing import Any

import numpy as np
import tensorflow as tf

from roboc_keras.attacks.compiled import CompiledClassifier, LogitsOf, Rows

_LONGEST_STRETCH = 100


def search(
    victim: CompiledClassifier, step: Callable[..., Rows], rows: Rows, passes: int, **settings: Any
) -> np.ndarray:
    """Repeat `step(logits_of, rows, index, **settings)` up to `passes` times, and return `rows["best"]`.

    `step` returns the rows it changes, among them "best" and "done". Once an example is done, its best point
    is final and it soon leaves; those that remain are packed into full batches again.
    """
    result = np.array(rows["best"])
    remaining = np.arange(len(result))
    rows = {**rows, "done": np.zeros(len(result), bool)}
    first = 0
    while first < passes and len(remaining):
        # Most examples that fall do so early, so the first stretches are the shortest.
        last = min(first + min(1 + first // 4, _LONGEST_STRETCH), passes)
        rows = victim.map(_stretch, rows, step=step, first=first, last=last, **settings)
        result[remaining] = rows["best"]
        if rows["done"].any():
            stay = ~rows["done"]
            remaining, rows = remaining[stay], {name: values[stay] for name, values in rows.items()}
        first = last
    return result


def select(condition: tf.Tensor, chosen: tf.Tensor, otherwise: tf.Tensor) -> tf.Tensor:
    """Whole examples from `chosen` or `otherwise`. It copies rows, where `tf.where` would broadcast."""
    return tf.raw_ops.Select(condition=condition, x=chosen, y=otherwise)


def _stretch(
    logits_of: LogitsOf,
    rows: Rows,
    step: Callable[..., Rows],
    first: tf.Tensor,
    last: tf.Tensor,
    **settings: Any,
) -> Rows:
    def unfinished(index: tf.Tensor, rows: Rows) -> tf.Tensor:
        return (index < last) & ~tf.reduce_all(rows["done"])

    def advance(index: tf.Tensor, rows: Rows) -> tuple[tf.Tensor, Rows]:
        new = {**rows, **step(logits_of, rows, index, **settings)}
        new["best"] = select(rows["done"], rows["best"], new["best"])
        new["done"] |= rows["done"]
        for name, values in new.items():
            values.set_shape(rows[name].shape)
        return index + 1, new

    return tf.while_loop(unfinished, advance, (first, rows), parallel_iterations=1)[1]
