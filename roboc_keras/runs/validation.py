"""The check after each epoch: a quick robustness estimate, and the ways in which training goes wrong."""

from typing import Any

import keras
import numpy as np

from roboc_keras.attacks import PGD, Square
from roboc_keras.attacks.victim import Victim
from roboc_keras.balls import Ball
from roboc_keras.data import Split, as_pixels
from roboc_keras.evaluation import evaluate

Row = dict[str, Any]
"""One line of `history.csv`."""

UNCERTIFIED_IMAGES = 256
"""How many images are attacked where no certificates spare the work."""
MASKING_GAP = 0.05
SUDDEN_FALL = 0.15
_STEPS_TO_LEAVE_CHANCE = 100


class TrainingFailed(ArithmeticError):
    """The run cannot yield a useful model, so it stops."""


def measure(classifier: keras.Model, split: Split, ball: Ball, step: int, bounded: bool) -> Row:
    """Accuracies on `split`. Robust means the worst case of short PGD and Square runs."""
    logits = Victim(classifier, 128).logits(as_pixels(split.images))
    _require_alive(logits, split.labels, step)
    attacked = slice(None if bounded else UNCERTIFIED_IMAGES)
    attacks = [PGD(ball, steps=10, loss="margin", early_stop=True), Square(ball, queries=100)]
    report = evaluate(classifier, split.images[attacked], split.labels[attacked], ball, attacks=attacks)
    after_pgd = [stage.robust_accuracy for stage in report.attacks if stage.name == attacks[0].name]
    return {
        "val_clean_accuracy": float(np.mean(logits.argmax(axis=1) == split.labels)),
        "val_pgd_accuracy": after_pgd[0] if after_pgd else report.robust_accuracy,
        "val_robust_accuracy": report.robust_accuracy,
        "val_certified_accuracy": report.certified_accuracy if bounded else None,
    }


def score(row: Row) -> tuple[bool, float]:
    """The higher, the better the epoch. Epochs at full ε outrank those on the ramp."""
    robust, certified = row["val_robust_accuracy"], row["val_certified_accuracy"]
    return not row["ramping"], row["val_clean_accuracy"] + (
        robust if certified is None else (robust + certified) / 2
    )


def evasion(history: list[Row]) -> str | None:
    """How the last epoch shows the model evading its training attack, if it does."""
    last = history[-1]
    if (
        len(history) > 1
        and (fall := history[-2]["val_robust_accuracy"] - last["val_robust_accuracy"]) > SUDDEN_FALL
    ):
        return f"Robust accuracy fell by {100 * fall:.0f} points in one epoch."
    gap = last["val_pgd_accuracy"] - last["val_robust_accuracy"]
    if last["val_certified_accuracy"] is None and gap > MASKING_GAP:
        return f"Gradients are masked: random search takes {100 * gap:.0f} points more than PGD."
    return None


def _require_alive(logits: np.ndarray, labels: np.ndarray, step: int) -> None:
    if not np.isfinite(logits).all():
        raise TrainingFailed(
            f"The model's outputs are NaN or infinite after step {step}. Lower --learning_rate."
        )
    predicted = np.unique(logits.argmax(axis=1))
    # A young model may give every image one class; one that ignores its input will not recover.
    hopeless = step >= _STEPS_TO_LEAVE_CHANCE or (logits == logits[0]).all()
    if hopeless and len(predicted) == 1 and len(labels) >= 20 and np.mean(labels == predicted[0]) < 0.8:
        raise TrainingFailed(
            f"Training collapsed to one class: after step {step} every image is given class {predicted[0]}. "
            "Lower --epsilon or --learning_rate, or raise --alpha."
        )
