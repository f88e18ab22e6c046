"""The loop of attacks that stop early: it runs several steps in a graph, then drops finished examples."""

from collections.abc import Callable
from typing import Any

import numpy as np
import tensorflow as tf

from roboc_keras.attacks.compiled import CompiledClassifier, LogitsOf
from roboc_keras.attacks.examples import Examples, map_rows, take

Step = Callable[..., tuple[Any, tf.Tensor]]
_MOST_STEPS_AT_ONCE = 100


def run_steps(
    classifier: CompiledClassifier, step: Step, examples: Examples, state: Any, count: int, **settings: Any
) -> np.ndarray:
    """Repeat `step(logits_of, examples, state, index, **settings)` up to `count` times; return `state.best`.

    `state` is a NamedTuple with one row per example in each field. `step` returns the next state, and which
    examples are done. Their `best` is then final, and the others are soon packed into full batches again.
    """
    examples = examples._replace(start=None)
    result = np.array(state.best)
    remaining = np.arange(len(result))
    first = 0
    while first < count and len(remaining):
        # Most successes come early, so finished examples are dropped most often at first.
        last = min(first + min(1 + first // 4, _MOST_STEPS_AT_ONCE), count)
        state, done = classifier.map(_steps, (examples, state), step=step, first=first, last=last, **settings)
        result[remaining] = state.best
        if done.any():
            remaining, examples, state = take((remaining, examples, state), ~done)
        first = last
    return result


def select(condition: tf.Tensor, chosen: tf.Tensor, otherwise: tf.Tensor) -> tf.Tensor:
    """Whole examples from `chosen` or `otherwise`. It copies rows, where `tf.where` would broadcast."""
    return tf.raw_ops.Select(condition=condition, x=chosen, y=otherwise)


def _steps(
    logits_of: LogitsOf,
    rows: tuple[Examples, Any],
    step: Step,
    first: tf.Tensor,
    last: tf.Tensor,
    **settings: Any,
) -> tuple[Any, tf.Tensor]:
    examples, state = rows

    def unfinished(index: tf.Tensor, state: Any, done: tf.Tensor) -> tf.Tensor:
        return (index < last) & ~tf.reduce_all(done)

    def advance(index: tf.Tensor, state: Any, done: tf.Tensor) -> tuple[tf.Tensor, Any, tf.Tensor]:
        new, finished = step(logits_of, examples, state, index, **settings)
        new, finished = new._replace(best=select(done, state.best, new.best)), done | finished
        map_rows(lambda after, before: after.set_shape(before.shape), (new, finished), (state, done))
        return index + 1, new, finished

    none_done = tf.zeros_like(examples.labels, tf.bool)
    return tuple(tf.while_loop(unfinished, advance, (first, state, none_done), parallel_iterations=1)[1:])
