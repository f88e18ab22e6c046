"""The private names of TensorFlow that we use."""

from collections.abc import Callable
from typing import Any

import tensorflow as tf
from tensorflow.core.protobuf.saved_model_pb2 import SavedModel as SavedModel
from tensorflow.python.framework import op_def_registry


def operation_definition(name: str) -> Any:
    """The `OpDef` of a graph operation such as "Conv2D", or None if TensorFlow has no such operation."""
    return op_def_registry.get(name)


def never_inlined(function: Callable[..., Any], signature: list[tf.TensorSpec]) -> Callable[..., Any]:
    """A `tf.function` that the graph optimiser treats as a graph of its own."""
    return tf.function(function, signature, autograph=False, experimental_attributes={"_noinline": True})


def is_tracing_within(outer: tf.Graph) -> bool:
    """Whether a loop, a branch or a function inside `outer` is being traced, and not `outer` itself."""
    inner = tf.compat.v1.get_default_graph()
    while inner is not None:
        inner = getattr(inner, "outer_graph", None)
        if inner is outer:
            return True
    return False
