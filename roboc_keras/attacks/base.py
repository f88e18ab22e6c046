"""What all attacks share: checked settings, and the call from arrays to adversarial images."""

import abc
import dataclasses
import math
import numbers
from typing import Any, ClassVar

import keras
import numpy as np

from roboc_keras import forward
from roboc_keras.adapters import adapted
from roboc_keras.attacks.compiled import CompiledClassifier, Rows, require_count
from roboc_keras.balls import Ball
from roboc_keras.inputs import checked

# Examples are searched in pools of about this many pixels: enough to refill batches as broken examples
# leave, and few enough that the working memory does not grow with the data.
_POOL_PIXELS = 2**20


@dataclasses.dataclass(frozen=True)
class Attack(abc.ABC):
    """A search of `ball`, around each image, for a point that the classifier gets wrong."""

    ball: Ball
    norms: ClassVar[tuple[str, ...]] = ("linf", "l2", "l1")
    resumes: ClassVar[bool] = False
    needs_gradients: ClassVar[bool] = True

    def __post_init__(self) -> None:
        if not isinstance(self.ball, Ball):
            raise ValueError(f"`ball` must be a ball such as `Linf(0.3)`, but is {self.ball!r}.")
        if self.ball.name not in self.norms:
            norms = " and ".join(self.norms)
            raise ValueError(f"{type(self).__name__} works in {norms}, but the ball is {self.ball.name}.")

    @property
    @abc.abstractmethod
    def name(self) -> str:
        """A short label for reports, such as "pgd40"."""

    @property
    def budget(self) -> str:
        """The most work spent on one example, in words for reports, such as "9 x 100 steps"."""
        steps = getattr(self, "steps", 1)
        runs = max(getattr(self, "targets", 1), 1) * getattr(self, "restarts", 1)
        return (f"{runs} x " if runs > 1 else "") + (f"{steps} steps" if steps > 1 else "1 step")

    def __call__(
        self,
        classifier: keras.Model,
        images: Any,
        labels: Any,
        *,
        seed: int = 0,
        batch_size: int | None = None,
        start: Any = None,
    ) -> np.ndarray:
        """Attack `images`, `(N, height, width, channels)` in [0, 1], whose true classes are `labels`.

        Returns float32 images of the same shape, each inside its ball and [0, 1]. PGD, APGD and Square can
        carry on from `start`, such as an earlier result, which is first projected into the ball. By default
        the batch is as large as `forward.batch_size` allows.
        """
        classifier, images, labels = adapted(classifier, images, labels)
        if start is not None:
            start = self._checked_start(start, images, labels)
        if not isinstance(seed, int | np.integer) or seed < 0:
            raise ValueError(f"`seed` must be a whole number, 0 or more, but is {seed!r}.")
        random = np.random.default_rng(seed)
        if batch_size is None:
            batch_size = forward.batch_size(classifier, images.shape[1:])
        victim = CompiledClassifier(classifier, batch_size)
        victim.check(images)
        victim.refuse_probabilities(images)

        adversarial = np.empty(images.shape, np.float32)
        size = max(_POOL_PIXELS // images[0].size, batch_size)
        for first in range(0, len(images), size):
            pool = slice(first, first + size)
            rows = {"images": np.asarray(images[pool], np.float32), "labels": labels[pool].astype(np.int32)}
            if start is not None:
                rows["candidate"] = self.ball.project(rows["images"], np.float32(start[pool])).numpy()
            adversarial[pool] = self._search(victim, rows, random)
        return adversarial

    @abc.abstractmethod
    def _search(self, victim: CompiledClassifier, rows: Rows, random: np.random.Generator) -> np.ndarray:
        """Attack one pool: "images", "labels" and, if there is a start, "candidate"."""

    def _checked_start(self, start: Any, images: np.ndarray, labels: np.ndarray) -> np.ndarray:
        if not self.resumes:
            raise ValueError(f"{type(self).__name__} always begins at the clean image. Leave out `start`.")
        if np.shape(start) != images.shape:
            raise ValueError(
                f"`start` must have the images' shape {images.shape}, but has {np.shape(start)}."
            )
        return checked(start, labels)[0]

    def _require_counts(self, *names: str, least: int = 1) -> None:
        for name in names:
            require_count(name, getattr(self, name), least)

    def _require_size(self, name: str) -> None:
        value = getattr(self, name)
        if not isinstance(value, numbers.Real) or not 0 <= float(value) < math.inf:
            raise ValueError(f"`{name}` must be a finite number, 0 or more, but is {value!r}.")


def stateless_seed(random: np.random.Generator) -> np.ndarray:
    return random.integers(2**31 - 1, size=2, dtype=np.int32)
