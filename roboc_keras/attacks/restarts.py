"""Runs an attack several times, each time on the examples where it has not yet succeeded."""

from collections.abc import Callable

import numpy as np

from roboc_keras.attacks import losses
from roboc_keras.attacks.compiled import CompiledClassifier
from roboc_keras.attacks.examples import Examples, take


def best_of_runs(
    classifier: CompiledClassifier,
    examples: Examples,
    run: Callable[[Examples], np.ndarray],
    *,
    restarts: int = 1,
    targets: int = 0,
    skip_targets: int = 0,
    samples: int = 1,
) -> np.ndarray:
    """Call `run` `restarts` times per rival class, and return each example's highest-margin point.

    The rivals are the `targets` highest wrong classes at the clean image, after the first `skip_targets`.
    With `targets=0`, `examples.rival` is None. A point is a success if all of `samples` passes say so.
    An image that is a success as it stands is returned as it is.
    """
    best = np.array(examples.images)
    clean, margins, success = _judged(classifier, best, examples, samples)
    # Any result replaces the clean image, which would be a poor point to carry on from.
    margins[:] = -np.inf
    rivals = wrong_classes(clean, examples.labels).T[skip_targets:][:targets] if targets else [None]
    for rival in rivals:
        for _ in range(restarts):
            index = np.flatnonzero(~success)
            if not len(index):
                return best
            attacked = take(examples._replace(rival=rival), index)
            found = run(attacked)
            _, reached, success[index] = _judged(classifier, found, attacked._replace(rival=None), samples)
            better = (reached > margins[index]) | success[index]
            best[index[better]], margins[index[better]] = found[better], reached[better]
    return best


def wrong_classes(logits: np.ndarray, labels: np.ndarray) -> np.ndarray:
    """`(N, classes - 1)`: every class but the true one, highest logit first."""
    order = np.argsort(-logits, axis=1, kind="stable").astype(np.int32)
    return order[order != labels[:, None]].reshape(len(labels), -1)


def _judged(
    classifier: CompiledClassifier, points: np.ndarray, examples: Examples, samples: int
) -> tuple[np.ndarray, ...]:
    """The mean logits at `points`, their margins, and whether every pass was a success."""
    passes = [classifier.logits(points) for _ in range(samples)]
    logits = np.mean(passes, axis=0)
    success = np.all([losses.succeeded(one, examples) for one in passes], axis=0)
    return logits, losses.objective("margin", logits, examples).numpy(), success
