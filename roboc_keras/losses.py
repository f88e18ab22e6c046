"""The distance from features to their class centre (Xu, Li and Yang, 2021, Eq. 3.6)."""

import base64
from typing import Any

import keras
import numpy as np
from keras import ops

from roboc_keras.internals.keras import attached_logits
from roboc_keras.layers import CenterDense, Tensor, is_square_logits


@keras.saving.register_keras_serializable("roboc_keras")
class CompactnessLoss(keras.losses.Loss):
    """‖features − centre of the label‖² / width, for the centres of `head`.

    It takes `(labels, features)`, so compile `rk.encoder(classifier)` with it, not the classifier.
    """

    def __init__(
        self, head: CenterDense, name: str = "compactness", reduction: str | None = "sum_over_batch_size"
    ) -> None:
        if not isinstance(head, CenterDense):
            raise ValueError(
                f"CompactnessLoss needs a head with fixed centres, but got a {type(head).__name__}. "
                "Pass the classifier's OrthogonalDense layer; `rk.with_orthogonal_head` adds one."
            )
        super().__init__(name=name, reduction=reduction, dtype="float32")
        # Keras would save a layer that is an attribute as part of the model, and miss it on loading.
        self._head = lambda: head

    def call(self, labels: Tensor, features: Tensor) -> Tensor:
        return center_distance(features, labels, self._kernel())

    def get_config(self) -> dict[str, Any]:
        # A saved encoder does not hold the head, so the centres themselves are stored here.
        kernel = ops.convert_to_numpy(self._kernel()).astype("<f4")
        return {
            "name": self.name,
            "reduction": self.reduction,
            "head": keras.saving.serialize_keras_object(self._head()),
            "kernel": base64.b64encode(kernel.tobytes()).decode("ascii"),
        }

    @classmethod
    def from_config(cls, config: dict[str, Any]) -> CompactnessLoss:
        head = keras.saving.deserialize_keras_object(config["head"])
        kernel = np.frombuffer(base64.b64decode(config["kernel"]), "<f4")
        head.kernel.assign(kernel.reshape(-1, head.units).astype(head.dtype))
        return cls(head, name=config["name"], reduction=config["reduction"])

    def _kernel(self) -> Tensor:
        if not self._head().built:
            raise ValueError("The head has no centres yet. Give the classifier an Input, or call it once.")
        return self._head().kernel


def center_distance(features: Tensor, labels: Tensor, kernel: Tensor) -> Tensor:
    """‖features − kernel[:, label]‖² / width, as float32 `(batch,)`.

    `features` is `(batch, width)`, `labels` is `(batch,)` or `(batch, 1)`, `kernel` is `(width, classes)`.
    A label that is no class raises. XLA cannot raise, so there its distance is NaN, with no gradient.
    """
    width, classes = kernel.shape
    _check_features(features, width, classes)
    labels = ops.convert_to_tensor(labels, "float32")
    _check_label_shape(tuple(labels.shape), features.shape[0])
    labels = ops.reshape(labels, (-1,))
    valid = (labels >= 0) & (labels < classes) & (labels == ops.floor(labels))
    valid = _required(valid, f"Labels must be whole numbers from 0 to {classes - 1}, the head's classes.")
    indices = ops.cast(ops.where(valid, labels, 0.0), "int32")
    targets = ops.transpose(ops.take(ops.convert_to_tensor(kernel, "float32"), indices, axis=1))
    distance = ops.mean(ops.square(ops.convert_to_tensor(features, "float32") - targets), axis=1)
    return ops.where(valid, distance, np.nan)


def _check_features(features: Tensor, width: int, classes: int) -> None:
    shape = tuple(features.shape)
    if (shape[1:] == (classes,) and classes != width) or is_square_logits(attached_logits(features)):
        raise ValueError(
            f"The compactness loss needs the {width} features that enter the head, but got its {classes} "
            "logits. Compile `rk.encoder(classifier)` with it, not the classifier."
        )
    if shape[1:] not in ((width,), (None,)):
        raise ValueError(f"The head takes features of shape (batch, {width}), but the loss got {shape}.")


def _check_label_shape(shape: tuple[int | None, ...], batch: int | None) -> None:
    if not shape or shape[1:] not in ((), (1,), (None,)):
        raise ValueError(
            f"Labels must be (batch,) or (batch, 1), but got {shape}. Take the argmax of one-hot labels."
        )
    if None not in (shape[0], batch) and shape[0] != batch:
        raise ValueError(f"Got {shape[0]} labels for {batch} rows of features. Give one for each.")


def _required(conditions: Tensor, message: str) -> Tensor:
    """`conditions`, once all hold. `keras.ops` has no assertion, hence the look at the backend."""
    try:
        holds = bool(ops.all(conditions))
    except TypeError:  # It is being traced, and has no value yet.
        if keras.backend.backend() != "tensorflow":
            return conditions
        import tensorflow as tf

        with tf.control_dependencies([tf.debugging.Assert(ops.all(conditions), [message])]):
            return tf.identity(conditions)
    if not holds:
        raise ValueError(message)
    return conditions
