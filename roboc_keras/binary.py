"""A model with one output as a classifier of two classes."""

from typing import Any

import keras
from keras import ops

from roboc_keras.internals.keras import attached_logits
from roboc_keras.layers import Tensor

HALVES = [[-0.5, 0.5]]
"""A lone logit is the margin of class 1 over class 0. This matrix splits it into two logits."""


@keras.saving.register_keras_serializable("roboc_keras")
class TwoClasses(keras.layers.Layer):
    """Two logits from one output: the logit of class 1 or, with `from_probability`, its sigmoid."""

    def __init__(self, from_probability: bool = False, **kwargs: Any) -> None:
        # A cast would drop the logit that Keras attaches to the output of a sigmoid.
        super().__init__(**kwargs | {"dtype": "float32", "autocast": False})
        self.from_probability = from_probability

    def call(self, outputs: Tensor) -> Tensor:
        if self.from_probability:
            beneath = attached_logits(outputs)
            outputs = log_odds(ops.cast(outputs, "float32")) if beneath is outputs else beneath
        return ops.reshape(ops.cast(outputs, "float32"), (-1, 1)) * ops.convert_to_tensor(HALVES, "float32")

    def compute_output_shape(self, input_shape: tuple[int | None, ...]) -> tuple[int | None, ...]:
        return (input_shape[0], 2)

    def get_config(self) -> dict[str, Any]:
        return super().get_config() | {"from_probability": self.from_probability}


def log_odds(probabilities: Tensor) -> Tensor:
    """The inverse of the sigmoid. It stays finite where float32 has rounded a probability to 0 or 1."""
    return ops.log(ops.maximum(probabilities, 1e-37)) - ops.log(ops.maximum(1 - probabilities, 2.0**-25))
