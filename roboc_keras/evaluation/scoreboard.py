"""The state of one evaluation in one ball, and the one loop that runs a stage on it."""

import contextlib
import dataclasses
import math
import threading
from collections.abc import Generator, Iterator, Sequence

import numpy as np
import tensorflow as tf

from roboc_keras import arrays
from roboc_keras.attacks import Attack, losses
from roboc_keras.balls import Ball
from roboc_keras.bounds import parallel
from roboc_keras.data import as_pixels
from roboc_keras.evaluation.journal import Entry, Journal
from roboc_keras.evaluation.model_under_test import ModelUnderTest, predicted
from roboc_keras.evaluation.progress import Progress
from roboc_keras.evaluation.results import StageResult
from roboc_keras.evaluation.stages import AttackStage, Chunk, Pace, Proof, Stage
from roboc_keras.files import digest

# A chunk is the unit of work that is journalled, and all of the data that a stage ever holds.
_BATCHES_PER_CHUNK = 4
_STEADY = Pace()


@dataclasses.dataclass(frozen=True)
class Options:
    seed: int
    attack_certified: bool
    progress: Progress
    journal: Journal
    proofs: Sequence[Proof]


class Scoreboard:
    """What is known so far of each example. Suites call `attack`, and each proof runs when its turn comes.

    Attributes:
        images: The clean images, uint8 or floats in [0, 1].
        adversarial: For each example, the worst image found so far.
        margins: The highest wrong logit less the true one, at `adversarial`. Above 0, the class is wrong.
        unbroken: Whether the model has classified the example correctly at every image tried.
        proved: Whether a proof covers the example's whole ball.
        decided_by: The index in `results` of the stage that proved or broke the example, or else -1.
        identity: Tells this model from any other in the journal. None where nothing is journalled.
        results: One for each stage that has run. `attacks` pairs those of the attacks with their attacks.
    """

    def __init__(
        self, model: ModelUnderTest, images: np.ndarray, labels: np.ndarray, ball: Ball, options: Options
    ) -> None:
        self.model, self.images, self.labels, self.ball, self.options = model, images, labels, ball, options
        self.adversarial = arrays.allocate(images.shape, np.float32, options.journal.folder)
        self.clean_predictions = model.predict(images)
        self.unbroken = self.clean_predictions == labels
        self.proved = np.zeros(len(labels), bool)
        self.decided_by = np.full(len(labels), -1)
        self.margins = np.empty(len(labels), np.float32)
        for chunk in self.chunks(np.arange(len(labels))):
            self.adversarial[chunk] = pixels = as_pixels(images[chunk])
            self.margins[chunk] = margins_of(model.logits(pixels), labels[chunk])
        self.clean_margins = self.margins.copy()
        self.results: list[StageResult] = []
        self.attacks: list[tuple[Attack, StageResult]] = []
        self.progress = options.progress
        self.no_certificate = model.obstacle()
        self._waiting = [] if self.no_certificate else sorted(options.proofs, key=lambda p: p.after_attacks)
        self._model_in_use = threading.Lock()
        self.identity = self._model_identity() if options.journal.folder else None
        self._run_proofs(attacks_done=0)

    @property
    def unproved(self) -> np.ndarray:
        """The indices of the examples that no proof excuses from attack."""
        return np.flatnonzero(~self.proved | self.options.attack_certified)

    @property
    def open(self) -> np.ndarray:
        """The indices of the examples that are still to be attacked."""
        return self.open_among(np.arange(len(self.labels)))

    def open_among(self, indices: np.ndarray) -> np.ndarray:
        return indices[self.unbroken[indices] & (~self.proved[indices] | self.options.attack_certified)]

    def attack(self, attack: Attack, indices: np.ndarray | None = None, *, carry_on: bool = False) -> int:
        """Attack these examples, by default the open ones; with `carry_on`, from their worst images so far.

        Returns how many of this attack's own images are misclassified.
        """
        indices = self.open if indices is None else indices
        wrong = self._run(AttackStage(attack), indices, "attack", carry_on, passes=attack.passes)
        self.attacks.append((attack, self.results[-1]))
        self._run_proofs(len(self.attacks))
        return wrong

    def inherit(self, smaller: Scoreboard) -> None:
        """Start from what was found in a smaller ball of the same norm."""
        for chunk in self.chunks(self.open):
            images = smaller.adversarial[chunk]
            self._keep_worst(chunk, images, self.model.logits(images))
            arrays.release(smaller.adversarial)

    def finish_proofs(self, up_to: float = math.inf) -> None:
        """Run the waiting proofs whose `after_attacks` is at most `up_to`."""
        self._run_proofs(up_to)

    def settle(self) -> np.ndarray:
        """Restore the clean image of each unbroken example. Returns the classes for `adversarial`."""
        if not self.model.random:
            # An image near the boundary could be misclassified when someone runs it in another batch.
            for chunk in self.chunks(np.flatnonzero(self.unbroken)):
                self.adversarial[chunk] = as_pixels(self.images[chunk])
        return self.model.predict(self.adversarial)

    def _run_proofs(self, attacks_done: float) -> None:
        while self._waiting and self._waiting[0].after_attacks <= attacks_done:
            proof, indices = self._waiting.pop(0), np.flatnonzero(self.unbroken & ~self.proved)
            pace = proof.pace(len(indices)) if hasattr(proof, "pace") else _STEADY
            self._run(proof, indices[np.argsort(self.margins[indices], kind="stable")], "proof", pace=pace)

    def _run(
        self,
        stage: Stage,
        indices: np.ndarray,
        kind: str,
        carry_on: bool = False,
        pace: Pace = _STEADY,
        passes: int = 0,
    ) -> int:
        clock = self.options.journal.clock
        started, unbroken, proved, wrong = clock(), self.unbroken.copy(), self.proved.copy(), 0
        tried = failures = successes = 0
        entries = self._entries(stage, indices, carry_on, pace)
        shown = self.progress.stage(stage.name, len(indices), passes, is_reserved=pace.seconds > 0)
        with shown as advance, contextlib.closing(entries):
            for chunk, entry in entries:
                self.proved[chunk] |= entry.proved
                if len(entry.images):
                    with self._model_in_use:
                        wrong += self._keep_worst(chunk, entry.images, entry.logits)
                arrays.release(self.images, self.adversarial)
                advance(len(chunk))
                tried, successes = tried + len(chunk), successes + entry.proved.sum()
                failures = 0 if entry.proved.any() else failures + len(chunk)
                if failures >= pace.patience + successes:
                    break
        newly_broken, newly_proved = unbroken & ~self.unbroken, self.proved & ~proved
        self.decided_by[newly_broken | newly_proved] = len(self.results)
        result = StageResult(
            name=stage.name,
            kind=kind,
            robust_accuracy=float(self.unbroken.mean()),
            seconds=clock() - started,
            budget=stage.budget + (", carried on" if carry_on else ""),
            attacked=tried,
            broken=int(newly_broken.sum()),
            proved=int(newly_proved.sum()),
            uses_gradients=stage.needs_gradients,
        )
        self.results.append(result)
        return wrong

    def _entries(
        self, stage: Stage, indices: np.ndarray, carry_on: bool, pace: Pace
    ) -> Generator[tuple[np.ndarray, Entry]]:
        size = pace.per_thread or _BATCHES_PER_CHUNK * self.model.batch_size
        chunks = [indices[start : start + size] for start in range(0, len(indices), size)]
        threads = parallel.workers(len(chunks)) if pace.per_thread else 1

        def entry(chunk: np.ndarray) -> tuple[np.ndarray, Entry]:
            return chunk, self._entry(stage, chunk, carry_on, pace.seconds, threads)

        # Work ahead is lost if the stage then stops early.
        ahead = len(chunks) if pace.patience == math.inf else 2
        yield from parallel.each(entry, chunks, ahead) if pace.per_thread else map(entry, chunks)

    def _entry(self, stage: Stage, chunk: np.ndarray, carry_on: bool, limit: float, threads: int) -> Entry:
        # Proofs are not counted, so that adding one does not reseed the attacks.
        seed = int(np.random.default_rng([self.options.seed, len(self.attacks), chunk[0]]).integers(2**31))
        start = self.adversarial[chunk] if carry_on else None
        examples = Chunk(as_pixels(self.images[chunk]), self.labels[chunk], self.ball, seed, start)

        def logits(images: np.ndarray) -> np.ndarray:
            with self._model_in_use:
                return self.model.logits(images)

        def compute() -> Entry:
            proved, images = stage(self.model, examples)
            if images is None:
                return Entry(proved, np.empty(0), np.empty(0))
            if not np.all(self.ball.contains(examples.images, images)):
                raise ValueError(f"The stage {stage.name} returned images outside {self.ball} or [0, 1].")
            return Entry(proved, images, logits(images))

        def still_holds(entry: Entry) -> bool:
            """Weights hidden in a function may have changed in a way that only the attack's images show."""
            if self.model.random or not len(entry.images):
                return True
            return np.array_equal(logits(entry.images), entry.logits, equal_nan=True)

        # A function is shown by its address, which says nothing of what it computes.
        if self.identity is None or " at 0x" in repr(stage):
            return compute()
        if not limit:
            inputs = (self.identity, stage, self.model.batch_size, *examples)
            return self.options.journal.recall(inputs, compute, still_holds, threads)

        def is_final(entry: Entry) -> bool:
            """A verdict stands under any time limit, and a time-out under one that is no longer."""
            decided = entry.proved | (predicted(entry.logits) != examples.labels)
            return (decided.all() or entry.limit >= limit) and still_holds(entry)

        question = (self.identity, stage.name, chunk, examples.images, examples.labels, self.ball)
        return self.options.journal.recall(
            question, lambda: compute()._replace(limit=limit), is_final, threads
        )

    def _model_identity(self) -> str | None:
        """A digest that tells this model from any other. None for a random one whose weights are hidden."""
        weights, surrogate = self.model.weights_digest(), self.model.surrogate_digest()
        if self.model.random:
            return weights and digest(weights, surrogate)
        # The same weights in other layers can give the same clean margins, and yet need another proof.
        layers = None if self.no_certificate else self.model.architecture()
        return digest(weights, surrogate, layers, self.clean_margins)

    def _keep_worst(self, indices: np.ndarray, images: np.ndarray, logits: np.ndarray) -> int:
        """Keep each image that is worse for the model than the one before. Returns how many it gets wrong."""
        labels = self.labels[indices]
        margins, wrong = margins_of(logits, labels), predicted(logits) != labels
        worse = margins > self.margins[indices]
        if self.model.random:  # The further past the boundary, the fewer lucky draws.
            keep = worse | (self.unbroken[indices] & wrong)
        else:
            # `logits` come from a faster form of the model, which may round differently.
            wrong[wrong] = self.model.predict(images[wrong]) != labels[wrong]
            keep = self.unbroken[indices] & (wrong | worse)
        self.adversarial[indices[keep]] = images[keep]
        self.margins[indices[keep]] = margins[keep]
        self.unbroken[indices] &= ~wrong
        return int(wrong.sum())

    def chunks(self, indices: np.ndarray) -> Iterator[np.ndarray]:
        """`indices` a few batches at a time. Images that lie on disk leave memory after each chunk."""
        size = _BATCHES_PER_CHUNK * self.model.batch_size
        for start in range(0, len(indices), size):
            yield indices[start : start + size]
            arrays.release(self.images, self.adversarial)


def margins_of(logits: np.ndarray, labels: np.ndarray) -> np.ndarray:
    margins = losses.margin(tf.constant(logits), tf.constant(labels, tf.int32)).numpy()
    return np.nan_to_num(margins, nan=1e30, posinf=1e30, neginf=-1e30)
