"""cleverhans's own FGM and PGD behind our interface, as an outside cross-check."""

import abc
import dataclasses
from typing import Any, ClassVar

import numpy as np
import tensorflow as tf

from roboc_keras.attacks.base import Attack
from roboc_keras.attacks.compiled import CompiledClassifier, LogitsOf
from roboc_keras.attacks.examples import Examples
from roboc_keras.attacks.pgd import even_step


class _Cleverhans(Attack):
    norms: ClassVar[tuple[str, ...]] = ("linf", "l2")

    @property
    def saturates(self) -> bool:
        return True

    @abc.abstractmethod
    def _call(self, logits_of: LogitsOf, images: tf.Tensor, **shared: Any) -> tf.Tensor:
        """Hand one batch to cleverhans."""

    def perturb(
        self, classifier: CompiledClassifier, examples: Examples, random: np.random.Generator
    ) -> np.ndarray:
        logits_of = classifier.differentiable(examples.images)
        norm = np.inf if self.ball.name == "linf" else 2

        def attack(batch: Examples) -> tf.Tensor:
            # By default cleverhans attacks the predicted labels, and does not clip.
            images, labels = batch.images, batch.labels
            found = self._call(
                logits_of, images, eps=self.ball.epsilon, norm=norm, y=labels, clip_min=0.0, clip_max=1.0
            )
            return self.ball.project(images, tf.where(tf.math.is_nan(found), images, found))

        return classifier.in_batches(attack, examples)


class CleverhansFGM(_Cleverhans):
    """cleverhans's `fast_gradient_method`."""

    steps: ClassVar[int] = 1

    @property
    def name(self) -> str:
        return "cleverhans-fgm"

    def _call(self, logits_of: LogitsOf, images: tf.Tensor, **shared: Any) -> tf.Tensor:
        from cleverhans.tf2.attacks.fast_gradient_method import fast_gradient_method

        return fast_gradient_method(logits_of, images, **shared)


@dataclasses.dataclass(frozen=True)
class CleverhansPGD(_Cleverhans):
    """cleverhans's `projected_gradient_descent`, with steps of `step_size` (2.5 ε / steps; at most ε).

    It starts at the clean image, because cleverhans's random start can only be seeded globally.
    """

    steps: int = 40
    step_size: float | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        self._require_counts("steps")
        if self.step_size is not None:
            self._require_size("step_size")

    @property
    def name(self) -> str:
        return f"cleverhans-pgd{self.steps}"

    @property
    def ascent_steps(self) -> int:
        return self.steps

    def _call(self, logits_of: LogitsOf, images: tf.Tensor, **shared: Any) -> tf.Tensor:
        from cleverhans.tf2.attacks.projected_gradient_descent import projected_gradient_descent

        wanted = even_step(self.ball.epsilon, self.steps) if self.step_size is None else self.step_size
        step_size = min(wanted, self.ball.epsilon)
        return projected_gradient_descent(logits_of, images, eps_iter=step_size, nb_iter=self.steps, **shared)
