"""The recipes' optimizers and learning-rate schedule."""

from dataclasses import asdict, dataclass
from typing import Any

import keras
import tensorflow as tf

from roboc_keras.internals.keras import adam_moments, variable_index


@keras.saving.register_keras_serializable("roboc_keras")
class MomentumSGD(keras.optimizers.Optimizer):
    """The paper's optimizer: v ← μv + g + `l2`·w, then w ← w − rate·v.

    Keras's `SGD(weight_decay=...)` keeps the decay out of the momentum, which at μ = 0.9 makes the same
    number about ten times weaker.
    """

    def __init__(self, learning_rate: Any = 0.1, momentum: float = 0.9, l2: float = 0.0, **kwargs: Any):
        super().__init__(learning_rate=learning_rate, **kwargs)
        self.momentum, self.l2 = momentum, l2

    def build(self, variables: list[keras.Variable]) -> None:
        if not self.built:
            super().build(variables)
            self.velocities = self.add_optimizer_variables(variables, "velocity")

    def update_step(self, gradient: tf.Tensor, variable: tf.Variable, learning_rate: tf.Tensor) -> None:
        velocity = self.velocities[variable_index(self, variable)]
        updated = self.momentum * velocity + gradient + self.l2 * variable
        self.assign(velocity, updated)
        self.assign_sub(variable, tf.cast(learning_rate, variable.dtype) * updated)

    def get_config(self) -> dict[str, Any]:
        return {**super().get_config(), "momentum": self.momentum, "l2": self.l2}


@keras.saving.register_keras_serializable("roboc_keras")
class FusedAdamW(keras.optimizers.AdamW):
    """Keras's AdamW with one kernel per variable, in place of a dozen passes over its memory."""

    def update_step(self, gradient: tf.Tensor, variable: tf.Variable, learning_rate: tf.Tensor) -> None:
        if self.amsgrad:
            return super().update_step(gradient, variable, learning_rate)
        first, second = adam_moments(self, variable)
        step = tf.cast(self.iterations + 1, variable.dtype)
        tf.raw_ops.ResourceApplyAdam(
            var=variable.handle,
            m=first.value.handle,
            v=second.value.handle,
            beta1_power=self.beta_1**step,
            beta2_power=self.beta_2**step,
            lr=tf.cast(learning_rate, variable.dtype),
            beta1=self.beta_1,
            beta2=self.beta_2,
            epsilon=self.epsilon,
            grad=tf.convert_to_tensor(gradient),
        )


@keras.saving.register_keras_serializable("roboc_keras")
@dataclass
class Trapezoid(keras.optimizers.schedules.LearningRateSchedule):
    """A learning rate that rises to `peak`, holds, and falls linearly to zero at step `steps`."""

    peak: float
    steps: int
    rising_steps: int
    falling_steps: int

    def __call__(self, step: tf.Tensor) -> tf.Tensor:
        step = tf.cast(step, tf.float32)
        rising, falling = (
            (step + 1) / max(self.rising_steps, 1),
            (self.steps - step) / max(self.falling_steps, 1),
        )
        return self.peak * tf.clip_by_value(tf.minimum(rising, falling), 0.0, 1.0)

    def get_config(self) -> dict[str, Any]:
        return asdict(self)
