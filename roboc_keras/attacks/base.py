"""What all attacks share: checked settings, and the call from arrays to adversarial images."""

import abc
import dataclasses
import math
import numbers
from typing import Any, ClassVar

import numpy as np

from roboc_keras import adapters, forward, inputs
from roboc_keras.attacks.compiled import CompiledClassifier, require_count
from roboc_keras.attacks.examples import Examples, take
from roboc_keras.balls import Ball

# Examples are attacked in pools of about this many pixels: enough to refill batches as finished examples
# leave, and few enough that the working memory does not grow with the data.
_POOL_PIXELS = 2**20


@dataclasses.dataclass(frozen=True)
class Attack(abc.ABC):
    """A search of `ball`, around each image, for a point that the classifier gets wrong.

    A subclass implements `perturb`, and overrides those of the attributes below that differ for it.
    """

    ball: Ball
    norms: ClassVar[tuple[str, ...]] = ("linf", "l2", "l1")
    needs_gradients: ClassVar[bool] = True
    takes_target: ClassVar[bool] = False
    """Whether `perturb` honours `examples.target`."""
    resumes: ClassVar[bool] = False
    """Whether `perturb` honours `examples.start`."""
    leaves_ball: ClassVar[bool] = False
    """Whether the search passes through points outside the ball on its way to a result inside."""

    def __post_init__(self) -> None:
        if not isinstance(self.ball, Ball):
            raise ValueError(f"`ball` must be a ball such as `Linf(0.3)`, but is {self.ball!r}.")
        if self.ball.name not in self.norms:
            norms = " and ".join(self.norms)
            raise ValueError(f"{type(self).__name__} works in {norms}, but the ball is {self.ball.name}.")

    @property
    def name(self) -> str:
        """A short label for reports, such as "pgd40"."""
        return type(self).__name__.lower()

    @property
    def budget(self) -> str:
        """The most work spent on one example, in words for reports, such as "9 x 100 steps"."""
        if (steps := getattr(self, "steps", None)) is None:
            return "not stated"
        runs = self._runs
        return (f"{runs} x " if runs > 1 else "") + (f"{steps} steps" if steps > 1 else "1 step")

    @property
    def passes(self) -> int:
        """About the most passes through the model for one example, or 0 if unknown. A gradient takes two."""
        return self._runs * getattr(self, "steps", 0) * (2 if self.needs_gradients else 1)

    @property
    def _runs(self) -> int:
        return max(getattr(self, "targets", 1), 1) * getattr(self, "restarts", 1)

    @property
    def ascent_steps(self) -> int:
        """How many steps of projected gradient ascent one run takes, or 0 for another kind of search."""
        return 0

    @property
    def saturates(self) -> bool:
        """Whether its loss has no gradient where the logits are large."""
        return getattr(self, "loss", None) == "plain_ce"

    def caveat(self, classes: int) -> str | None:
        """A sentence for the report, if the attack departs from its definition with this many classes."""
        return None

    @abc.abstractmethod
    def perturb(
        self, classifier: CompiledClassifier, examples: Examples, random: np.random.Generator
    ) -> np.ndarray:
        """An adversarial version of each of `examples.images`, inside `self.ball` and [0, 1].

        The examples are already checked, and come a few batches at a time. `classifier.logits(images)` scores
        arrays, and `classifier(images)` gives logits that a `tf.GradientTape` can differentiate.
        """

    def __call__(
        self,
        classifier: Any,
        images: Any,
        labels: Any = None,
        *,
        target: Any = None,
        seed: int = 0,
        batch_size: int | None = None,
        start: Any = None,
    ) -> np.ndarray:
        """Attack `images`, `(N, ...)` in [0, 1], whose true classes are `labels`.

        Returns float32 images of the same shape, each inside its ball and [0, 1].

        Args:
            classifier: anything that `adapt` takes.
            images: an array, or else a `tf.data.Dataset` of `(images, labels)`, without `labels`.
            target: for PGD, APGD and Square, the class to reach: one for all images, or one for each.
            batch_size: by default, as large as `forward.batch_size` allows.
            start: for PGD, APGD and Square, points to carry on from. They are first projected into the ball.
        """
        classifier, images, labels = adapters.adapted(classifier, images, labels)
        self._require_gradients(classifier)
        if target is not None:
            target = self._checked_target(target, classifier, images, labels)
        if start is not None:
            start = self._checked_start(start, images)
        if not isinstance(seed, int | np.integer) or seed < 0:
            raise ValueError(f"`seed` must be a whole number, 0 or more, but is {seed!r}.")
        random = np.random.default_rng(seed)
        if batch_size is None:
            batch_size = forward.batch_size(classifier, images.shape[1:])
        compiled = CompiledClassifier(classifier, batch_size)
        compiled.check(images)
        compiled.refuse_probabilities(images)

        examples = Examples(images, labels.astype(np.int32), target, start)
        adversarial = np.empty(images.shape, np.float32)
        size = max(_POOL_PIXELS // images[0].size, batch_size)
        for first in range(0, len(images), size):
            pool = slice(first, first + size)
            adversarial[pool] = self._attack_pool(compiled, take(examples, pool), random)
        return adversarial

    def _attack_pool(
        self, classifier: CompiledClassifier, examples: Examples, random: np.random.Generator
    ) -> np.ndarray:
        images, start = np.array(examples.images, np.float32), examples.start
        if start is not None:
            start = self.ball.project(images, np.float32(start)).numpy()
        found = self.perturb(classifier, examples._replace(images=images, start=start), random)
        if np.shape(found) != images.shape:
            raise ValueError(
                f"The attack {self.name} must return images of shape {images.shape}, not {np.shape(found)}."
            )
        return found

    def _require_gradients(self, classifier: Any) -> None:
        can_differentiate = (
            adapters.has_gradients(classifier) or adapters.surrogate_of(classifier) is not None
        )
        if self.needs_gradients and not can_differentiate:
            raise ValueError(
                f"The attack {self.name} needs gradients, and the model has none. Use Square, or give the "
                "model a `surrogate` that has them, such as the float model it was converted from."
            )

    def _checked_target(
        self, target: Any, classifier: Any, images: np.ndarray, labels: np.ndarray
    ) -> np.ndarray:
        if not self.takes_target:
            raise ValueError(
                f"The attack {self.name} takes no `target`. PGD, Square and APGD without `targets` do."
            )
        target = inputs.checked_labels(
            np.full(len(labels), target) if np.ndim(target) == 0 else target, "target"
        )
        if len(target) != len(labels):
            raise ValueError(f"`target` must be one class, or one for each of {len(labels)} images.")
        inputs.require_classes(classifier, images.shape[1:], target, "target")
        if np.array_equal(target, labels):
            raise ValueError("`target` holds the true classes. Give the wrong classes to aim at.")
        return target.astype(np.int32)

    def _checked_start(self, start: Any, images: np.ndarray) -> np.ndarray:
        if not self.resumes:
            raise ValueError(f"{type(self).__name__} always begins at the clean image. Leave out `start`.")
        if np.shape(start) != images.shape:
            raise ValueError(
                f"`start` must have the images' shape {images.shape}, but has {np.shape(start)}."
            )
        return inputs.checked_images(start)

    def _require_counts(self, *names: str, least: int = 1) -> None:
        for name in names:
            require_count(name, getattr(self, name), least)

    def _require_size(self, name: str) -> None:
        value = getattr(self, name)
        if not isinstance(value, numbers.Real) or not 0 <= float(value) < math.inf:
            raise ValueError(f"`{name}` must be a finite number, 0 or more, but is {value!r}.")


def stateless_seed(random: np.random.Generator) -> np.ndarray:
    return random.integers(2**31 - 1, size=2, dtype=np.int32)
