"""Which of the data's classes each output stands for, where the model has no class names."""

import math
import shlex
from collections.abc import Sequence

import keras
import numpy as np

from roboc_keras import adapters, arrays, data, forward
from roboc_keras.evaluation.model_under_test import USUAL_BATCH, predictions

_MOST_VALUES, _FEWEST_IMAGES, _MOST_IMAGES = 2**24, 256, 2000
_SIGNIFICANCE = 0.01
_LEAST_RECALL_GAIN = 0.3
_MOST_LISTED = 200


def matched(dataset: data.Dataset, classifier: keras.Model, classes: int) -> data.Dataset:
    """`dataset`, labelled in the order of the outputs of a `classifier` that has no class names.

    Raises ValueError where the classifier's own predictions leave that order in doubt, or contradict it.
    """
    ordered = dataset.matched_to(None, classes)
    if dataset.class_names is None:  # Bare labels count the outputs.
        return ordered
    assert dataset.test is not None and ordered.test is not None
    count = min(max(_MOST_VALUES // math.prod(dataset.image_shape), _FEWEST_IMAGES), _MOST_IMAGES)
    rows = data.subset(dataset, count)
    images, labels = arrays.take(dataset.test.images, rows), ordered.test.labels[rows]
    forward.agrees(classifier, images)
    with forward.true_float32():
        answers = predictions(
            classifier, images, forward.batch_size(classifier, images.shape[1:], USUAL_BATCH)
        )
    names = list(ordered.class_names or map(str, range(classes)))

    # Keras and torchvision sort class folders as text, which puts "10" before "2".
    if not dataset.named and all(name.isdecimal() for name in dataset.class_names) and sorted(names) != names:
        as_text = dataset.matched_to(sorted(names), classes)
        assert as_text.test is not None
        text_labels = as_text.test.labels[rows]
        if _is_better(answers == text_labels, answers == labels):
            ordered, labels, names = as_text, text_labels, sorted(names)
        elif (text_labels != labels).any() and not _is_better(answers == labels, answers == text_labels):
            for candidate in (labels, text_labels):  # A wrong input range would be the likelier cause.
                adapters.require_input_range(classifier, images, candidate)
            raise ValueError(
                "The model has no class names, and its accuracy does not tell whether it counts the classes "
                f"as numbers ({np.mean(answers == labels):.1%}) or as text "
                f"({np.mean(answers == text_labels):.1%}). For numbers, pass {_flag(names)} ; for text, as "
                f"Keras and torchvision sort folders, pass {_flag(sorted(names))}"
            )
    _refuse_contradicted_order(answers, labels, names)
    return ordered


def _refuse_contradicted_order(answers: np.ndarray, labels: np.ndarray, names: list[str]) -> None:
    """Raise if another order fits far better. Using it would flatter the model, so it is only suggested."""
    from scipy import optimize

    answers, labels = answers[answers >= 0], labels[answers >= 0]
    if np.count_nonzero(answers != labels) < -math.log2(_SIGNIFICANCE):
        return
    # The confusion matrix has only the classes that occur, since a model may have very many outputs.
    occurring, indices = np.unique([labels, answers], return_inverse=True)
    labels, answers = indices.reshape(2, -1)
    shares = np.zeros((len(occurring),) * 2)
    np.add.at(shares, (labels, answers), 1 / np.bincount(labels)[labels])
    _, outputs = optimize.linear_sum_assignment(shares + 1e-9 * np.eye(len(shares)), maximize=True)
    moved = np.flatnonzero(outputs != np.arange(len(outputs)))
    seen = np.intersect1d(moved, labels)
    # A model that merely confuses two classes gains on one of them what it loses on the other.
    if not len(seen) or np.mean(shares[seen, outputs[seen]] - shares[seen, seen]) < _LEAST_RECALL_GAIN:
        return
    right, right_as_is = answers == outputs[labels], answers == labels
    if _is_better(right, right_as_is, among=math.perm(len(outputs), len(moved))):
        order = np.array(names, dtype=object)
        order[occurring[outputs]] = order[occurring]
        raise ValueError(
            "The model has no class names, and does not count the classes in the data's order: it is right "
            f"on {right_as_is.mean():.1%} of the images in that order, and on {right.mean():.1%} in another. "
            f"Pass the order that it was trained with, which seems to be {_flag(list(order))}"
        )


def _is_better(right: np.ndarray, rival_right: np.ndarray, among: int = 1) -> bool:
    """A one-sided sign test, with Bonferroni's correction for an order that was picked `among` so many."""
    from scipy import special, stats

    wins, losses = np.count_nonzero(right & ~rival_right), np.count_nonzero(rival_right & ~right)
    # In logarithms, because both the p-value and `among` can pass the range of a float.
    log_p = special.logsumexp(stats.binom.logpmf(np.arange(wins, wins + losses + 1), wins + losses, 0.5))
    return bool(log_p + math.log(among) < math.log(_SIGNIFICANCE))


def _flag(names: Sequence[str]) -> str:
    listed = ",".join(f'"{name}"' if "," in name else name for name in names[:_MOST_LISTED])
    return f"--class_names={shlex.quote(listed)}" + (",..." if names[_MOST_LISTED:] else "")
