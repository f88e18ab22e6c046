"""Which classes are taken for which under attack, in a size that can be read whatever their number."""

from collections import Counter
from typing import NamedTuple

import numpy as np

from roboc_keras.evaluation.results import Results

MOST_CLASSES = 16


class Confusion(NamedTuple):
    """`counts` has a row for each true class among `rows`, and a column for each prediction among `columns`.

    The rows' classes come first among the columns, so right answers lie on the diagonal. `hidden` classes
    are left out. If there are any, a last column of `counts` adds up their predictions.
    """

    rows: list[str]
    columns: list[str]
    counts: np.ndarray
    hidden: int


def under_attack(report: Results) -> Confusion | None:
    """All classes if they are few, and otherwise those of the most frequent mistakes."""
    if report.labels is None or report.adversarial_predictions is None:
        return None
    pairs = Counter(zip(report.labels.tolist(), report.adversarial_predictions.tolist(), strict=True))
    occurring = {member for pair in pairs for member in pair}
    shown: set[int] = set()
    for pair in sorted(pairs, key=lambda pair: (pair[0] == pair[1], -pairs[pair], pair)):
        if len(shown.union(pair)) <= MOST_CLASSES:
            shown.update(pair)
    rows = sorted(shown.intersection(label for label, _ in pairs))
    columns = rows + sorted(shown.difference(rows))
    hidden = len(occurring) - len(shown)
    counts = np.zeros((len(rows), len(columns) + bool(hidden)), int)
    for (label, prediction), count in pairs.items():
        if label in shown:
            counts[rows.index(label), columns.index(prediction) if prediction in shown else -1] += count
    return Confusion(report.names_of(np.array(rows)), report.names_of(np.array(columns)), counts, hidden)
