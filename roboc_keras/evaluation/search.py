"""The state of one evaluation in one ball: the worst point found so far for each example."""

import dataclasses
from collections.abc import Iterator

import numpy as np
import tensorflow as tf

from roboc_keras import arrays, bounds
from roboc_keras.attacks import Attack, Square, losses
from roboc_keras.balls import Ball
from roboc_keras.data import as_pixels
from roboc_keras.evaluation.journal import Journal
from roboc_keras.evaluation.report import Stage
from roboc_keras.evaluation.subject import Subject, predicted
from roboc_keras.files import digest

# A chunk is the unit of work that is journalled, and all of the data that an attack ever holds.
_BATCHES_PER_CHUNK = 4


@dataclasses.dataclass(frozen=True)
class Options:
    seed: int
    attack_certified: bool
    progress: bool
    journal: Journal


class Search:
    """`images` are uint8, or floats in [0, 1]. Per example it keeps one image and a few numbers.

    `margins` are the highest wrong logit less the true one at `adversarial`, so they rise to 0 as an
    example nears its fall. `standing` marks the examples that nothing has broken yet.
    """

    def __init__(
        self, subject: Subject, images: np.ndarray, labels: np.ndarray, ball: Ball, options: Options
    ) -> None:
        self.subject, self.images, self.labels, self.ball, self.options = (
            subject,
            images,
            labels,
            ball,
            options,
        )
        self.no_certificate = subject.obstacle()
        self.adversarial = arrays.allocate(images.shape, np.float32, options.journal.folder)
        self.clean_predictions = subject.predict(images)
        self.standing = self.clean_predictions == labels
        self.certified = np.zeros(len(labels), bool)
        self.margins = np.empty(len(labels), np.float32)
        for chunk in self._chunks(
            "certifying" if self.no_certificate is None else "", np.arange(len(labels))
        ):
            self.adversarial[chunk] = pixels = as_pixels(images[chunk])
            self.margins[chunk], _ = self._judged(pixels, labels[chunk])
            if self.no_certificate is None:
                self.certified[chunk] = self.standing[chunk] & bounds.certify(
                    subject.classifier, pixels, labels[chunk], ball, batch_size=subject.victim.batch_size
                )
        self.clean_margins = self.margins.copy()
        self.runs: list[tuple[Attack, Stage]] = []
        # The margins stand for the architecture, and for weights that Keras does not know of.
        self._behaviour = None if subject.random else digest(self.clean_margins)

    @property
    def uncertified(self) -> np.ndarray:
        """The indices of the examples that no proof excuses from attack."""
        return np.flatnonzero(~self.certified | self.options.attack_certified)

    @property
    def open(self) -> np.ndarray:
        """The indices of the examples whose fate is undecided."""
        return self.still_standing(self.uncertified)

    def still_standing(self, indices: np.ndarray) -> np.ndarray:
        return indices[self.standing[indices]]

    def run(self, attack: Attack, indices: np.ndarray | None = None, *, carry_on: bool = False) -> np.ndarray:
        """Attack these examples, by default the open ones; with `carry_on`, from their worst points.

        Returns whether this attack's own output is wrong, for each of them.
        """
        indices = self.open if indices is None else indices
        started, standing = self.options.journal.clock(), self.standing.sum()
        wrong = np.zeros(len(self.labels), bool)
        for chunk in self._chunks(attack.name, indices):
            wrong[chunk] = self.offer(chunk, self._attacked(attack, chunk, carry_on))
        stage = Stage(
            name=attack.name,
            robust_accuracy=float(self.standing.mean()),
            seconds=self.options.journal.clock() - started,
            budget=_budget(attack) + (", carried on" if carry_on else ""),
            attacked=len(indices),
            broken=int(standing - self.standing.sum()),
            uses_gradients=not isinstance(attack, Square),
        )
        self.runs.append((attack, stage))
        return wrong[indices]

    def offer(self, indices: np.ndarray, candidates: np.ndarray) -> np.ndarray:
        """Keep each candidate that is worse for the classifier than what we had. Returns which are wrong."""
        labels, standing = self.labels[indices], self.standing[indices]
        margins, wrong = self._judged(candidates, labels)
        if not self.subject.random:
            # Attacks run a faster form of the classifier, which may round differently.
            wrong[wrong] = self.subject.predict(candidates[wrong]) != labels[wrong]
        keep = standing & (wrong | (margins > self.margins[indices]))
        if self.subject.random:  # The further past the boundary, the fewer lucky draws.
            keep |= margins > self.margins[indices]
        self.adversarial[indices[keep]] = candidates[keep]
        self.margins[indices[keep]] = margins[keep]
        self.standing[indices] &= ~wrong
        return wrong

    def inherit(self, smaller: "Search") -> None:
        """Start from what was found in a smaller ball of the same norm."""
        for chunk in self._chunks("", self.open):
            self.offer(chunk, smaller.adversarial[chunk])
            arrays.release(smaller.adversarial)

    def finish(self) -> np.ndarray:
        """Settle `adversarial`, and return the classifier's own predictions for it."""
        if not self.subject.random:
            # A near miss could tip over when someone classifies it again in another batch.
            for chunk in self._chunks("", np.flatnonzero(self.standing)):
                self.adversarial[chunk] = as_pixels(self.images[chunk])
        return self.subject.predict(self.adversarial)

    def _attacked(self, attack: Attack, chunk: np.ndarray, carry_on: bool) -> np.ndarray:
        pixels, labels, victim = as_pixels(self.images[chunk]), self.labels[chunk], self.subject.victim
        seed = int(np.random.default_rng([self.options.seed, len(self.runs), chunk[0]]).integers(2**31))
        start = self.adversarial[chunk] if carry_on else None

        def compute() -> np.ndarray:
            return attack(
                victim.classifier, pixels, labels, seed=seed, batch_size=victim.batch_size, start=start
            )

        inputs = (self._behaviour, attack, seed, victim.batch_size, pixels, labels, start)
        candidates = self.options.journal.recall(inputs, compute)
        if not np.all(self.ball.contains(pixels, candidates)):
            raise ValueError(f"The attack {attack.name} returned images outside {self.ball} or [0, 1].")
        return candidates

    def _judged(self, images: np.ndarray, labels: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        logits = self.subject.victim.logits(images)
        margins = losses.margin(tf.constant(logits), tf.constant(labels, tf.int32)).numpy()
        return np.nan_to_num(margins, nan=1e30, posinf=1e30, neginf=-1e30), predicted(logits) != labels

    def _chunks(self, activity: str, indices: np.ndarray) -> Iterator[np.ndarray]:
        from tqdm import tqdm

        size = _BATCHES_PER_CHUNK * self.subject.victim.batch_size
        shown = self.options.progress and activity and len(indices)
        with tqdm(desc=activity, total=len(indices), unit=" images", disable=not shown, leave=False) as bar:
            for start in range(0, len(indices), size):
                yield (chunk := indices[start : start + size])
                arrays.release(self.images, self.adversarial)
                bar.update(len(chunk))


def _budget(attack: Attack) -> str:
    if isinstance(attack, Square):
        return f"{attack.queries} queries"
    steps, runs = (
        getattr(attack, "steps", 1),
        max(getattr(attack, "targets", 1), 1) * getattr(attack, "restarts", 1),
    )
    return (f"{runs} x " if runs > 1 else "") + (f"{steps} steps" if steps > 1 else "1 step")
