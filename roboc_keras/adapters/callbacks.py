"""A runtime as a TensorFlow operation, with a gradient where the runtime has one."""

import contextlib
import os
import weakref
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import tensorflow as tf

from roboc_keras.adapters.runtime import Backward, Runtime, usable_cores

_FAILURES: list[BaseException] = []


def scores_of(runtime: Runtime, inputs: tf.Tensor, count: int, dtype: Any) -> tf.Tensor:
    """`(batch, count)` scores. A gradient costs one backward pass, on what the forward pass has kept."""
    call = _Call(runtime, count, dtype)

    def gradient(upstream: tf.Tensor) -> tf.Tensor:
        call.gradients_taken += 1
        return _callback(call.backward, [inputs, upstream], np.float32, inputs.shape)

    scores = _callback(call.forward, [tf.stop_gradient(inputs)], dtype, (inputs.shape[0], count))
    return with_gradient(scores, inputs, gradient) if runtime.has_gradients else scores


def with_gradient(
    values: tf.Tensor, inputs: tf.Tensor, gradient: Callable[[tf.Tensor], tf.Tensor]
) -> tf.Tensor:
    """`values`, whose gradient to `inputs` is `gradient(upstream)`.

    They are computed beforehand, because `tf.custom_gradient` objects to a model that reads variables.
    """

    @tf.custom_gradient
    def attached(values: tf.Tensor, _: tf.Tensor) -> tuple[tf.Tensor, Callable[..., Any]]:
        return tf.identity(values), lambda upstream: (None, gradient(tf.convert_to_tensor(upstream)))

    return attached(tf.stop_gradient(values), inputs)


def has_one_thread() -> bool:
    """Whether TensorFlow runs the operations of all graphs in a single thread, as it does on one core."""
    chosen = tf.config.threading.get_inter_op_parallelism_threads()
    return (chosen or int(os.environ.get("TF_NUM_INTEROP_THREADS") or 0) or usable_cores()) == 1


@contextlib.contextmanager
def original_errors() -> Iterator[None]:
    """In this block, what a user's model raises inside a graph comes out as itself, not as TensorFlow's."""
    _FAILURES.clear()
    try:
        yield
    except tf.errors.OpError:
        if _FAILURES:
            raise _FAILURES.pop() from None
        raise


class _Call:
    """One place in a graph where the runtime is called.

    A graph is traced in full before it runs. So by then `gradients_taken` says how many backward passes
    follow each forward pass. If none does, the forward pass keeps nothing. An eager call cannot know that, so
    its backward pass repeats the forward one.
    """

    def __init__(self, runtime: Runtime, count: int, dtype: Any) -> None:
        # TensorFlow keeps the callbacks of a graph for ever, and they must not keep the model too.
        self._runtime: Runtime = runtime if tf.executing_eagerly() else weakref.proxy(runtime)
        self._count, self._dtype = count, dtype
        self.gradients_taken = self._passes_left = 0
        self._kept: tuple[np.ndarray, Backward] | None = None

    def forward(self, inputs: np.ndarray) -> np.ndarray:
        if not len(inputs):
            return np.zeros((0, self._count), self._dtype)
        with self._runtime.lock:
            self._kept = None
            if self.gradients_taken:
                scores, backward = self._runtime.run_with_backward(inputs)
                self._kept, self._passes_left = (np.array(inputs), backward), self.gradients_taken
            else:
                scores = self._runtime.run(inputs)
        return np.array(scores, self._dtype).reshape(len(inputs), self._count)

    def backward(self, inputs: np.ndarray, upstream: np.ndarray) -> np.ndarray:
        with self._runtime.lock:
            # Another thread may have run the same graph in between.
            if self._kept is None or not np.array_equal(self._kept[0], inputs):
                return np.array(self._runtime.run_with_backward(inputs)[1](upstream), np.float32, order="C")
            backward = self._kept[1]
            self._passes_left -= 1
            if not self._passes_left:
                self._kept = None
            return np.array(backward(upstream), np.float32, order="C")


def _callback(
    function: Callable[..., np.ndarray], tensors: list[tf.Tensor], dtype: Any, shape: Any
) -> tf.Tensor:
    if tf.executing_eagerly():
        return tf.constant(function(*(tensor.numpy() for tensor in tensors)))

    def reporting(*arrays: np.ndarray) -> np.ndarray:
        try:
            return function(*arrays)
        except BaseException as error:
            _FAILURES[:] = [error]
            raise

    result = tf.numpy_function(reporting, tensors, tf.as_dtype(dtype))
    result.set_shape(shape)
    return result
