"""The fastest way to run a Keras model inside a `tf.function`."""

import keras
import tensorflow as tf

from roboc_keras import graph
from roboc_keras.forward.batches import never_empty
from roboc_keras.forward.lowering import lower, without_softmax
from roboc_keras.forward.operations import Function, Opaque, Step, Unbounded
from roboc_keras.forward.rewrites import embedded, optimised, shortened, with_stock_gradients

__all__ = ["forward", "frozen_logits", "logits"]


@tf.autograph.experimental.do_not_convert
def forward(model: keras.Model, *, dtype: str = "float32", training: bool = False) -> Function:
    """`model` as a function from float32 to float32, differentiable to its input and its weights.

    Convolutions and dense layers compute in `dtype`, while the model stays float32. Subclassed models and
    layers that we do not know are simply called. With `training`, Dropout and BatchNorm act as in `fit`.

    The function reads the weights whenever it runs, with one exception, made for attacks: if you call
    `forward` in a `tf.function` and use the result in a loop there, the weights are read, folded and cast
    once, before the loop. So a loop that changes or differentiates weights should call `forward` itself.
    """
    return _runner(model, dtype, training, beneath_softmax=False)


@tf.autograph.experimental.do_not_convert
def logits(model: keras.Model, *, dtype: str = "float32", training: bool = False) -> Function:
    """As `forward`, but beneath a final softmax, where gradients do not vanish."""
    run = _runner(model, dtype, training, beneath_softmax=True)
    ending = [] if tf.inside_function() else lower(graph.calls(model))[-2:]
    if not any(isinstance(step.operation, Opaque | Unbounded) for step in ending):
        return run
    # A softmax inside a layer that we do not know shows only in a graph.
    traced = tf.function(run, autograph=False, reduce_retracing=True)
    return lambda images: traced(images) if tf.executing_eagerly() else run(images)


def frozen_logits(model: keras.Model, *, in_branch: bool = False) -> Function:
    """As `logits`, for export: call this eagerly, and any graph of the result keeps the present weights.

    Set `in_branch` to call the result inside a `tf.cond`.
    """
    folded = shortened(without_softmax(lower(graph.calls(model))))
    folded = with_stock_gradients(folded) if in_branch else folded

    def run(images: tf.Tensor) -> tf.Tensor:
        steps = optimised(embedded(folded), "float32")
        return never_empty(
            lambda batch: _beneath_softmax(_execute(steps, batch)), graph.as_input(model, images)
        )

    return run


def _runner(model: keras.Model, dtype: str, training: bool, *, beneath_softmax: bool) -> Function:
    calls = graph.calls(model)

    def prepare(update: tf.Tensor | bool) -> list[Step]:
        steps = lower(calls, training=training, update=update)
        return optimised(without_softmax(steps) if beneath_softmax else steps, dtype)

    home = tf.compat.v1.get_default_graph() if tf.inside_function() and not training else None
    hoisted = prepare(True) if home else []

    @tf.autograph.experimental.do_not_convert
    def run(images: tf.Tensor) -> tf.Tensor:
        images = graph.as_input(model, tf.cast(images, tf.float32))
        steps = hoisted if home and _is_nested_in(home) else prepare(update=tf.size(images) > 0)
        finish = _beneath_softmax if beneath_softmax else tf.identity
        return never_empty(lambda batch: finish(_execute(steps, batch)), images)

    return run


def _is_nested_in(outer: tf.Graph) -> bool:
    inner = tf.compat.v1.get_default_graph()
    while inner is not None:
        inner = getattr(inner, "outer_graph", None)
        if inner is outer:
            return True
    return False


def _execute(steps: list[Step], images: tf.Tensor) -> tf.Tensor:
    values, from_keras = [images], [True]
    for step in steps:
        to_keras = isinstance(step.operation, Opaque)
        # Our lower precision must not reach Keras's layers, nor theirs ours.
        inputs = [
            values[n] if from_keras[n] == to_keras else tf.cast(values[n], tf.float32) for n in step.inputs
        ]
        values.append(step.operation(*inputs))
        from_keras.append(to_keras)
    outputs = keras.tree.flatten(values[-1])
    if len(outputs) != 1:
        raise ValueError(f"The model must have one output, but has {len(outputs)}. Keep only the logits.")
    return tf.cast(outputs[0], tf.float32)


def _beneath_softmax(outputs: tf.Tensor) -> tf.Tensor:
    if tf.executing_eagerly():
        return outputs
    source = outputs.op
    while source.type in ("Cast", "Identity"):
        source = source.inputs[0].op
    return tf.cast(source.inputs[0], tf.float32) if source.type == "Softmax" else outputs
