"""A function from arrays to scores as a runtime. It has gradients if it is written in JAX."""

import contextlib
import sys
from collections.abc import Callable
from typing import Any

import numpy as np

from roboc_keras.adapters.runtime import Backward, Runtime, scores_among


class ArrayFunction(Runtime):
    """The function is called as it is: compiling it would freeze the weights and random numbers it reads."""

    kind = "function"
    may_use_tensorflow = True

    def __init__(self, function: Callable[[Any], Any]) -> None:
        super().__init__()
        self._function = function
        self._convert: Callable[[np.ndarray], Any] = np.array

    def prepare(self, inputs: np.ndarray) -> np.ndarray:
        jax = sys.modules.get("jax")  # No function uses JAX unless it has been imported.
        try:
            scores = self._scores(self._convert(inputs))
        except AttributeError:
            if jax is None:
                raise
            scores = self._scores(jax.numpy.array(inputs))  # It may need what only JAX's arrays have.
        if jax is not None and isinstance(scores, jax.Array):
            self.kind, self._convert = "JAX function", jax.numpy.array
            # JAX raises one of these if the function passes through NumPy or a callback on its way.
            with contextlib.suppress(TypeError, ValueError):
                self.run_with_backward(inputs)[1](np.ones(scores.shape, np.float32))
                self.has_gradients, self.may_use_tensorflow = True, False
        return self.run(inputs)

    def run(self, inputs: np.ndarray) -> np.ndarray:
        scores = self._scores(self._convert(inputs))
        return np.asarray(scores.detach().cpu() if hasattr(scores, "detach") else scores)

    def run_with_backward(self, inputs: np.ndarray) -> tuple[np.ndarray, Backward]:
        import jax

        scores, pull_back = jax.vjp(self._scores, jax.numpy.array(inputs))

        def backward(upstream: np.ndarray) -> np.ndarray:
            return np.asarray(pull_back(jax.numpy.array(upstream, scores.dtype).reshape(scores.shape))[0])

        return np.asarray(scores), backward

    def _scores(self, inputs: Any) -> Any:
        outputs = self._function(inputs)
        has_row_each = isinstance(outputs, list) and len(outputs) == len(inputs)
        if has_row_each and all(np.ndim(row) < 2 for row in outputs):
            return np.asarray(outputs)
        return scores_among(outputs)
