"""Muon (Jordan et al., 2024) for convolutional networks."""

from typing import Any

import keras
import tensorflow as tf

from roboc_keras.internals.keras import adam_moments
from roboc_keras.training.optimizers import FusedAdamW

QUINTIC = (3.4445, -4.775, 2.0315)
ITERATIONS = 4
_FEWEST_INPUTS = 1024
_SPARSE_POWER = 0.6
_SPARSE_FLOOR = 0.005
"""In units of a kernel's root mean square. It lets a weight of zero grow again."""


@keras.saving.register_keras_serializable("roboc_keras")
class Muon(FusedAdamW):
    """Moves each 2-D convolution's kernel along its orthogonalised Nesterov momentum, and decays it.

    All other weights get Adam at `adam_ratio` times the rate, and no decay. Keras's own `Muon` takes only
    matrices, and leaves convolutions to Adam. With `dense`, the kernels of dense layers that have 1,024
    inputs or more, such as one that reads a flattened map, are treated as the convolutions' are.

    With `sparse`, a weight's step grows with its size. Intervals widen with the sum of a layer's absolute
    weights, so under a bound term most belong at zero, and steps of equal size keep pushing them off it.
    """

    def __init__(
        self,
        learning_rate: Any = 0.02,
        weight_decay: float = 0.05,
        momentum: float = 0.9,
        adam_ratio: float = 0.1,
        dense: bool = False,
        sparse: bool = False,
        **kwargs: Any,
    ):
        super().__init__(learning_rate, weight_decay, **{"beta_2": 0.99, "epsilon": 1e-8} | kwargs)
        self.momentum, self.adam_ratio, self.dense, self.sparse = momentum, adam_ratio, dense, sparse

    def build(self, variables: list[keras.Variable]) -> None:
        if not self.built:
            self.exclude_from_weight_decay([each for each in variables if not self._is_kernel(each)])
            super().build(variables)

    def update_step(self, gradient: tf.Tensor, variable: tf.Variable, learning_rate: tf.Tensor) -> None:
        if not self._is_kernel(variable):
            return super().update_step(gradient, variable, self.adam_ratio * learning_rate)
        stored, _ = adam_moments(self, variable)
        velocity = self.momentum * stored + gradient
        self.assign(stored, velocity)
        direction = orthogonalised(tf.reshape(gradient + self.momentum * velocity, [-1, variable.shape[-1]]))
        direction = tf.reshape(direction, variable.shape)
        if self.sparse:
            size = tf.abs(variable) * tf.math.reciprocal_no_nan(tf.sqrt(tf.reduce_mean(tf.square(variable))))
            direction *= (size + _SPARSE_FLOOR) ** _SPARSE_POWER
        self.assign_sub(variable, tf.cast(learning_rate, variable.dtype) * direction)

    def get_config(self) -> dict[str, Any]:
        own = ("momentum", "adam_ratio", "dense", "sparse")
        return super().get_config() | {name: getattr(self, name) for name in own}

    def _is_kernel(self, variable: Any) -> bool:
        rank = len(variable.shape)
        return rank == 4 or (self.dense and rank == 2 and variable.shape[0] >= _FEWEST_INPUTS)


def orthogonalised(matrix: tf.Tensor) -> tf.Tensor:
    """`matrix` with its singular values brought near 1, by Newton-Schulz iteration.

    Each iteration multiplies X by a polynomial of XᵀX. Here the polynomials are multiplied together at the
    size of that small square, so the tall X is used twice in all, and not twice in each iteration.
    """
    if matrix.shape[0] < matrix.shape[1]:
        return tf.transpose(orthogonalised(tf.transpose(matrix)))
    matrix *= tf.math.reciprocal_no_nan(tf.norm(matrix))
    gram = tf.matmul(matrix, matrix, transpose_a=True)
    a, b, c = QUINTIC
    product = None
    for _ in range(ITERATIONS):
        factor = a * tf.eye(matrix.shape[1], dtype=matrix.dtype) + b * gram + c * (gram @ gram)
        product = factor if product is None else product @ factor
        gram = factor @ gram @ factor
    return matrix @ product
