"""The check between epochs: a quick robustness estimate, and the ways in which training goes wrong."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import keras
import numpy as np

from roboc_keras import bounds, calibration
from roboc_keras.attacks import FGSM, PGD, Attack, Square
from roboc_keras.attacks.compiled import CompiledClassifier
from roboc_keras.balls import Ball
from roboc_keras.data import Split, as_pixels
from roboc_keras.data.sampling import even_sample
from roboc_keras.training.balance import class_mean, class_means

Row = dict[str, Any]
"""One line of `history.csv`. Its accuracies are means over the classes."""

UNCERTIFIED_IMAGES = 256
"""How many images are attacked where no certificates spare the work."""
LINEARLY_BOUNDED_IMAGES = 500
PASSES_PER_ATTACKED_IMAGE = 60
"""About what an image costs, in forward passes, where half of the images stand."""
MASKING_GAP = 0.05
SUDDEN_FALL = 0.15
STEPS_TO_LEAVE_CHANCE = 100
_PATIENCE = 6
_VALUES_PER_CHUNK = 2**24


class TrainingFailed(ArithmeticError):
    """The run cannot yield a useful model, so it stops."""


@dataclass(frozen=True)
class Validator:
    """Scores the present weights of `classifier` on `split`.

    If `bounded`, intervals certify what they can. With `linear_bounds`, those go on where intervals fail.
    """

    classifier: keras.Model
    split: Split
    bounded: bool
    batch_size: int
    linear_bounds: bool = False

    @property
    def attacked(self) -> np.ndarray:
        if self.linear_bounds:
            return even_sample(self.split.labels, LINEARLY_BOUNDED_IMAGES)
        return even_sample(self.split.labels, len(self.split) if self.bounded else UNCERTIFIED_IMAGES)

    @property
    def standard_error(self) -> float:
        """The most that it can be for a robust accuracy. A class of few images makes it large."""
        counts = np.unique(self.split.labels[self.attacked], return_counts=True)[1]
        return float(np.sqrt(np.sum(0.25 / counts)) / len(counts))

    def logits(self, split: Split) -> np.ndarray:
        return outputs(self.classifier, split, self.batch_size)

    def measure(self, ball: Ball, step: int) -> Row:
        """Robust is the worst case of one attack step, and of short runs of PGD and Square."""
        labels, logits = self.split.labels, self.logits(self.split)
        _require_alive(logits, step)
        right, rows = logits.argmax(axis=1) == labels, self.attacked
        by_class = class_means(right, labels)
        certified = np.zeros(len(labels), bool)
        if self.bounded:
            certify = partial(bounds.certify, self.classifier, ball=ball, batch_size=self.batch_size)
            certified[rows] = right[rows] & in_chunks(certify, self.split, rows)
        row: Row = {"val_clean_accuracy": class_mean(right, labels)}
        standing = right.copy()
        for name, attack in {
            "one_step": FGSM(ball),
            "pgd": PGD(ball, steps=10, loss="margin", early_stop=True),
            "robust": Square(ball, queries=100),
        }.items():
            if len(open_rows := rows[standing[rows] & ~certified[rows]]):
                standing[open_rows] = in_chunks(partial(self._withstands, attack), self.split, open_rows)
            row[f"val_{name}_accuracy"] = class_mean(standing[rows], labels[rows])
        if self.linear_bounds and len(open_rows := rows[standing[rows] & ~certified[rows]]):
            verify = partial(bounds.verify, self.classifier, ball=ball, optimise=False)
            certified[open_rows] = in_chunks(verify, self.split, open_rows)
        return row | {
            "val_certified_accuracy": class_mean(certified[rows], labels[rows]) if self.bounded else None,
            "constant": int(np.ptp(logits.argmax(axis=1)) == 0 < np.ptp(labels)),
            "weakest_class": int(np.nanargmin(by_class)),
            "weakest_class_accuracy": float(np.nanmin(by_class)),
            "temperature": calibration.fit_temperature(logits, labels),
        }

    def _withstands(self, attack: Attack, pixels: np.ndarray, labels: np.ndarray) -> np.ndarray:
        found = attack(self.classifier, pixels, labels, batch_size=self.batch_size)
        return self.logits(Split(found, labels)).argmax(axis=1) == labels


def outputs(model: keras.Model, split: Split, batch_size: int) -> np.ndarray:
    """The outputs beneath any final softmax."""
    compiled = CompiledClassifier(model, batch_size)
    return in_chunks(lambda pixels, _: compiled.logits(pixels), split)


def in_chunks(
    function: Callable[[np.ndarray, np.ndarray], Any], split: Split, rows: np.ndarray | None = None
) -> np.ndarray:
    """`function(pixels, labels)` of these rows, or of all, a few at a time: floats take much memory."""
    rows = np.arange(len(split)) if rows is None else rows
    size = max(_VALUES_PER_CHUNK // split.images[0].size, 2)
    chunks = np.split(rows, range(size, len(rows), size))
    return np.concatenate([function(as_pixels(split.images[each]), split.labels[each]) for each in chunks])


def last_is_best(history: list[Row], standard_error: float) -> bool:
    """Whether no earlier epoch is better than the last by more than sampling error.

    On a few validation images some early epoch is bound to be lucky, and the later one has learnt more. An
    epoch that falls short of a user's model, which is epoch 0, is never the best.
    """
    floor = _clean_plus_robust(history[0]) if history[0]["epoch"] == 0 else 0
    rivals = [row for row in history if row["epoch"] and _clean_plus_robust(row) >= floor]
    if not rivals or rivals[-1] is not history[-1]:
        return False
    return _score(history[-1], bonus=standard_error) >= max(map(_score, rivals))


def evasion(history: list[Row], norm: str, standard_error: float) -> str | None:
    """How the last validation shows the model evading its training attack, if it does."""
    last, robust = history[-1], history[-1]["val_robust_accuracy"]
    fall, masking = max(SUDDEN_FALL, 2.5 * standard_error), max(MASKING_GAP, 1.5 * standard_error)
    before = history[-2]["val_robust_accuracy"] if len(history) > 1 and history[-2]["epoch"] else 0.0
    if before - robust > fall:
        return f"Robust accuracy fell by {100 * (before - robust):.0f} points."
    if last["val_certified_accuracy"] is not None:
        return None
    if (gap := last["val_pgd_accuracy"] - robust) > masking:
        return f"Gradients are masked: random search takes {100 * gap:.0f} points more than PGD."
    # In L1 a single step is weak on any model, and on the ramp the model has not met the full ε.
    one_step = last["val_one_step_accuracy"]
    if norm != "l1" and not last["ramping"] and one_step - robust > max(robust, fall):
        return f"The model withstands one attack step ({one_step:.0%}), but not ten ({robust:.0%})."
    return None


def _clean_plus_robust(row: Row) -> float:
    return row["val_clean_accuracy"] + row["val_robust_accuracy"]


def _score(row: Row, bonus: float = 0.0) -> tuple[bool, bool, float]:
    """The higher, the better the epoch. A constant model ranks last, and epochs on the ramp next."""
    robust, certified = row["val_robust_accuracy"], row["val_certified_accuracy"]
    unproved = 0 if certified is None else robust - certified
    return _tells_classes_apart(row), not row["ramping"], _clean_plus_robust(row) - unproved / 2 + bonus


def _require_alive(logits: np.ndarray, step: int) -> None:
    if not np.isfinite(logits).all():
        raise TrainingFailed(
            f"The model's outputs are NaN or infinite after step {step}. Lower --learning_rate."
        )
    if step and len(logits) > 1 and (logits == logits[0]).all():  # A model that ignores its input stays so.
        raise collapse(step)


def require_several_classes(history: list[Row]) -> None:
    """A young model may give every image one class, and any model may do so for a moment."""
    recent = [row for row in history if row["step"] >= STEPS_TO_LEAVE_CHANCE][-_PATIENCE:]
    if len(recent) == _PATIENCE and not any(map(_tells_classes_apart, recent)):
        raise collapse(history[-1]["step"])


def _tells_classes_apart(row: Row) -> bool:
    return not row.get("constant")  # The rows of a run of format 1 do not say.


def collapse(step: int) -> TrainingFailed:
    return TrainingFailed(
        f"Training collapsed to one class: after step {step} every image is given the same one. The classes "
        "may be too alike under this attack. Lower --epsilon or --learning_rate, or raise --alpha."
    )
