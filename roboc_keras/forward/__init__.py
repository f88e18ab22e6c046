"""The fastest way to run a Keras model inside a `tf.function`, and the check that Keras agrees with it."""

from roboc_keras.forward.agreement import agrees
from roboc_keras.forward.memory import batch_size
from roboc_keras.forward.precision import true_float32
from roboc_keras.forward.running import Function, forward, frozen_logits, logits

__all__ = ["Function", "agrees", "batch_size", "forward", "frozen_logits", "logits", "true_float32"]
