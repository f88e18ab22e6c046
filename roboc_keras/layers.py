"""Classification heads. They use `keras.ops` alone, so they run on every backend of Keras."""

import collections
import contextlib
import contextvars
import math
import numbers
import weakref
from collections.abc import Iterable, Iterator
from typing import Any

import keras
import numpy as np
from keras import ops

from roboc_keras import centers

Tensor = Any

# A context variable, because each replica of a distribution strategy calls the head from its own thread.
_calls: contextvars.ContextVar[list[tuple[Tensor, Tensor]]] = contextvars.ContextVar("head_calls")
_square_logits: weakref.WeakValueDictionary[int, Tensor] = weakref.WeakValueDictionary()


class CenterDense(keras.layers.Layer):
    """`features @ kernel`, where the columns of `kernel` are frozen class centres of length `scale`.

    Takes `(batch, width)` features and returns `(batch, units)` logits, in float32 under mixed precision
    too. The kernel is a weight that is never trainable, so a saved model keeps the centres it was trained
    with. Subclasses choose them in `unit_centers`.
    """

    def __init__(
        self, units: int, scale: float = 10.0, class_names: Iterable[str] | None = None, **kwargs: Any
    ) -> None:
        if not isinstance(units, numbers.Integral) or isinstance(units, bool) or units < 1:
            raise ValueError(f"`units` is the number of classes, a positive integer, but got {units!r}.")
        if not isinstance(scale, numbers.Real) or not 0 < float(scale) < math.inf:
            raise ValueError(f"`scale` is the length of a centre, a positive number, but got {scale!r}.")
        # Logits near scale² = 100 would be rounded to steps of 0.5 in bfloat16.
        wide = keras.dtype_policies.get(kwargs.pop("dtype", None)).compute_dtype == "float64"
        super().__init__(dtype="float64" if wide else "float32", **kwargs)
        self.units: int = int(units)
        self.scale: float = float(scale)
        self._names: _Names = _Names(class_names, self.units)

    @property
    def class_names(self) -> tuple[str, ...] | None:
        return self._names.names

    def unit_centers(self, width: int) -> np.ndarray:
        """`(width, units)`, with columns of length 1."""
        raise NotImplementedError("Use OrthogonalDense or MaxMahalanobisDense, or override `unit_centers`.")

    def build(self, input_shape: tuple[int | None, ...]) -> None:
        if len(input_shape) != 2 or input_shape[1] is None:
            raise ValueError(
                f"{type(self).__name__} takes features of shape (batch, width), but got {input_shape}. "
                "Put Flatten or a global pooling layer before it."
            )
        width = input_shape[1]
        kernel = (self.scale * self.unit_centers(width)).astype(self.dtype)
        self.kernel = self.add_weight(
            name="kernel",
            shape=kernel.shape,
            initializer=lambda shape, dtype: ops.convert_to_tensor(kernel, dtype),
            trainable=False,
        )
        self.input_spec = keras.InputSpec(ndim=2, axes={-1: width})

    def call(self, features: Tensor) -> Tensor:
        logits = ops.matmul(features, self.kernel)
        _calls.get([]).append((features, logits))
        if self.kernel.shape[0] == self.units:
            _square_logits[id(logits)] = logits
        return logits

    def compute_output_shape(self, input_shape: tuple[int | None, ...]) -> tuple[int | None, ...]:
        return (*input_shape[:-1], self.units)

    def get_config(self) -> dict[str, Any]:
        own = {"units": self.units, "scale": self.scale, "class_names": self._names.config()}
        return super().get_config() | own


@keras.saving.register_keras_serializable("roboc_keras")
class OrthogonalDense(CenterDense):
    """The frozen, dense, orthogonal head of Xu, Li and Yang (2021), for any width and number of classes.

    `kernel` is their Algorithm 1 where the width is a power of two; see `centers.orthogonal`.
    """

    def unit_centers(self, width: int) -> np.ndarray:
        return centers.orthogonal(width, self.units)


@keras.saving.register_keras_serializable("roboc_keras")
class MaxMahalanobisDense(CenterDense):
    """The head of the MMC baseline (Pang et al., 2020): a simplex that uses `units - 1` of the features."""

    def unit_centers(self, width: int) -> np.ndarray:
        return centers.max_mahalanobis(width, self.units)


@keras.saving.register_keras_serializable("roboc_keras")
class NamedDense(keras.layers.Dense):
    """An ordinary trainable head that carries class names. Its logits are float32 unless told otherwise."""

    def __init__(self, units: int, class_names: Iterable[str] | None = None, **kwargs: Any) -> None:
        super().__init__(units, **{"dtype": "float32"} | kwargs)
        self._names: _Names = _Names(class_names, self.units)

    @property
    def class_names(self) -> tuple[str, ...] | None:
        return self._names.names

    def get_config(self) -> dict[str, Any]:
        return super().get_config() | {"class_names": self._names.config()}


@contextlib.contextmanager
def recorded_calls() -> Iterator[list[tuple[Tensor, Tensor]]]:
    """Collect `(features, logits)` from each call that this thread makes to a `CenterDense`."""
    calls: list[tuple[Tensor, Tensor]] = []
    token = _calls.set(calls)
    try:
        yield calls
    finally:
        _calls.reset(token)


def is_square_logits(tensor: Tensor) -> bool:
    """Whether `tensor` is the logits of a head with as many classes as features, which its shape hides."""
    return id(tensor) in _square_logits


class _Names:
    """Checked class names, out of reach of Keras's attribute tracking, which wraps and walks tuples."""

    def __init__(self, names: Iterable[str] | None, classes: int) -> None:
        if isinstance(names, str | bytes | set | frozenset | dict):
            raise ValueError(f"`class_names` must be a list in label order, not a {type(names).__name__}.")
        self.names = None if names is None else tuple(str(name) for name in names)
        if self.names is None:
            return
        if len(self.names) != classes:
            raise ValueError(f"Got {len(self.names)} class names for {classes} classes. Give one for each.")
        name, count = collections.Counter(self.names).most_common(1)[0]
        if count > 1:
            raise ValueError(f"The class name {name!r} appears {count} times. Give each class its own.")

    def config(self) -> list[str] | None:
        return None if self.names is None else list(self.names)
