"""Runs one search after another, each on the examples that the earlier ones left standing."""

from collections.abc import Callable, Iterator

import numpy as np

from roboc_keras.attacks import losses
from roboc_keras.attacks.compiled import CompiledClassifier, Rows


def on_survivors(
    victim: CompiledClassifier,
    rows: Rows,
    run: Callable[[Rows], np.ndarray],
    *,
    restarts: int = 1,
    targets: int = 0,
    skip_targets: int = 0,
    samples: int = 1,
) -> np.ndarray:
    """Call `run` `restarts` times per target, and return each example's worst point.

    The targets are the highest wrong classes at the clean image, after the first `skip_targets`; `run` finds
    them in its rows under "targets". With `targets=0` there are none. A point counts as misclassified if
    all of `samples` passes say so. An image that is misclassified as it stands is returned as it is.
    """
    worst = np.array(rows["images"])
    clean, margins, standing = _judged(victim, worst, rows["labels"], samples)
    # The clean image is no rival to a search's result: it would be a poor point to carry on from.
    margins[:] = -np.inf
    for aim in _aims(clean, rows["labels"], targets, skip_targets):
        for _ in range(restarts):
            index = np.flatnonzero(standing)
            if not len(index):
                return worst
            found = run({name: values[index] for name, values in {**rows, **aim}.items()})
            _, reached, standing[index] = _judged(victim, found, rows["labels"][index], samples)
            better = (reached > margins[index]) | ~standing[index]
            worst[index[better]], margins[index[better]] = found[better], reached[better]
    return worst


def wrong_classes(logits: np.ndarray, labels: np.ndarray) -> np.ndarray:
    """`(N, classes - 1)`: every class but the true one, highest logit first."""
    order = np.argsort(-logits, axis=1, kind="stable").astype(np.int32)
    return order[order != labels[:, None]].reshape(len(labels), -1)


def _aims(logits: np.ndarray, labels: np.ndarray, targets: int, skip: int) -> Iterator[Rows]:
    if not targets:
        yield {}
    for column in wrong_classes(logits, labels).T[skip : skip + targets]:
        yield {"targets": column}


def _judged(
    victim: CompiledClassifier, images: np.ndarray, labels: np.ndarray, samples: int
) -> tuple[np.ndarray, ...]:
    """Mean logits, their margins, and whether any pass was right."""
    passes = np.stack([victim.logits(images) for _ in range(samples)])
    right = (passes.argmax(axis=2) == labels) & ~np.isnan(passes).any(axis=2)
    logits = passes.mean(axis=0)
    return logits, losses.margin(logits, labels).numpy(), right.any(axis=0)
