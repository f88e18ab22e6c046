"""Two models on the same examples."""

import numpy as np

from roboc_keras.evaluation.results import Comparison, Difference, Results
from roboc_keras.evaluation.uncertainty import paired_interval

_RIGHT = {"clean": ("broken", "open", "proved"), "robust": ("open", "proved"), "certified": ("proved",)}
"""The verdicts that count towards each accuracy."""


def compare(report: Results, other: Results, name: str) -> Comparison:
    """`name` is that of the `other` model. Raises ValueError unless both scored the same examples."""
    if report.verdicts is None or other.verdicts is None:
        raise ValueError("A report of format 1 has no verdicts to compare. Evaluate that model again.")
    if report.norm != other.norm:
        raise ValueError(f"The reports are of different norms, {report.norm} and {other.norm}.")
    if not _same_examples(report, other):
        raise ValueError("The reports are not of the same examples in the same order.")
    differences = []
    for figure, right in _RIGHT.items():
        accuracies = getattr(report, f"{figure}_accuracy"), getattr(other, f"{figure}_accuracy")
        if None not in accuracies:
            ours, theirs = np.isin(report.verdicts, right), np.isin(other.verdicts, right)
            wins, losses = int(np.sum(ours & ~theirs)), int(np.sum(theirs & ~ours))
            low, high = paired_interval(wins, losses, report.examples)
            differences.append(Difference(figure, *accuracies, low, high, wins, losses))
    warnings = tuple(warning for warning in other.warnings if warning not in report.warnings)
    return Comparison(name, other.epsilon, tuple(differences), warnings)


def _same_examples(report: Results, other: Results) -> bool:
    """The models may number the classes differently, but the labels must group the examples alike."""
    if report.examples != other.examples:
        return False
    if report.files is not None and other.files is not None and (report.files != other.files).any():
        return False
    if report.labels is None or other.labels is None:
        return True
    pairs = set(zip(report.labels.tolist(), other.labels.tolist(), strict=True))
    return len(pairs) == len(report.classes) == len(other.classes)
