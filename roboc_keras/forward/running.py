"""A model as a function that runs its steps."""

from typing import Any

import keras
import tensorflow as tf

from roboc_keras.binary import log_odds
from roboc_keras.forward.batches import never_empty
from roboc_keras.forward.lowering import ends_in_sigmoid, lower, without_softmax
from roboc_keras.forward.operations import Function, Opaque, Step, Unbounded, finished_after
from roboc_keras.forward.rewrites import embedded, optimised, shortened, with_stock_gradients, with_winograd
from roboc_keras.internals.tensorflow import is_tracing_within
from roboc_keras.network import graph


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
    """As `forward`, but beneath a final softmax or sigmoid, where gradients do not vanish."""
    run = _runner(model, dtype, training, beneath_softmax=True)
    ending = [] if tf.inside_function() else lower(graph.calls(model), penalties=True)[-2:]
    if not ends_in_sigmoid(ending) and not any(isinstance(s.operation, Opaque | Unbounded) for s in ending):
        return run
    # A sigmoid, and a softmax inside a layer that we do not know, are looked for in the graph.
    traced = tf.function(run, autograph=False, reduce_retracing=True)
    return lambda images: traced(images) if tf.executing_eagerly() else run(images)


def frozen_logits(model: keras.Model, *, in_branch: bool = False) -> Function:
    """As `logits`, for export: call this eagerly, and any graph of the result keeps the present weights.

    A final sigmoid stays. Set `in_branch` to call the result inside a `tf.cond`.
    """
    folded = shortened(without_softmax(lower(graph.calls(model))))
    folded = with_stock_gradients(folded) if in_branch else folded
    return lambda images: _exported(model, optimised(embedded(folded), "float32"), images)


def live_logits(model: keras.Model) -> Function:
    """As `frozen_logits`, for a model whose weights are too large to lie in a graph."""
    return lambda images: _exported(
        model, optimised(without_softmax(lower(graph.calls(model))), "float32"), images
    )


def _exported(model: keras.Model, steps: list[Step], images: tf.Tensor) -> tf.Tensor:
    return never_empty(lambda batch: _beneath_softmax(execute(steps, batch)), graph.as_input(model, images))


def _runner(model: keras.Model, dtype: str, training: bool, *, beneath_softmax: bool) -> Function:
    calls = graph.calls(model)

    def prepare(update: tf.Tensor | bool) -> list[Step]:
        steps = lower(calls, training=training, update=update, penalties=True)
        return with_winograd(optimised(without_softmax(steps) if beneath_softmax else steps, dtype))

    home = tf.compat.v1.get_default_graph() if tf.inside_function() and not training else None
    hoisted = prepare(True) if home else []

    @tf.autograph.experimental.do_not_convert
    def run(images: tf.Tensor) -> tf.Tensor:
        images = graph.as_input(model, tf.cast(images, tf.float32))
        steps = hoisted if home and is_tracing_within(home) else prepare(update=tf.size(images) > 0)
        finish = _beneath_probabilities if beneath_softmax else tf.identity
        return never_empty(lambda batch: finish(execute(steps, batch)), images)

    return run


def execute(steps: list[Step], images: tf.Tensor) -> tf.Tensor:
    values, from_keras = {0: images}, [True]
    for step, finished in zip(steps, finished_after(steps), strict=True):
        to_keras = isinstance(step.operation, Opaque)
        # Our lower precision must not reach Keras's layers, nor theirs ours.
        inputs = [
            values[n] if from_keras[n] == to_keras else tf.cast(values[n], tf.float32) for n in step.inputs
        ]
        values[len(from_keras)] = step.operation(*inputs)
        from_keras.append(to_keras)
        for number in finished:
            del values[number]
    return tf.cast(only_output(values[len(steps)]), tf.float32)


def only_output(outputs: Any) -> tf.Tensor:
    tensors = keras.tree.flatten(outputs)
    if len(tensors) != 1:
        raise ValueError(f"The model must have one output, but has {len(tensors)}. Pass it through rk.adapt.")
    return tensors[0]


def _beneath_probabilities(outputs: tf.Tensor) -> tf.Tensor:
    beneath = _input_of("Sigmoid", outputs)
    if beneath is None:
        return _beneath_softmax(outputs)
    # Sigmoids that round to 1 tie, and the model's class depends on that. So the values are recovered from
    # the outputs, and only the gradient is that of the logits.
    beneath = tf.clip_by_value(beneath, -1e30, 1e30)
    return tf.stop_gradient(log_odds(outputs)) + (beneath - tf.stop_gradient(beneath))


def _beneath_softmax(outputs: tf.Tensor) -> tf.Tensor:
    beneath = _input_of("Softmax", outputs)
    return outputs if beneath is None else beneath


def _input_of(kind: str, outputs: tf.Tensor) -> tf.Tensor | None:
    """What entered the operation of the graph that made `outputs`, if that is of this kind."""
    if tf.executing_eagerly():
        return None
    source = outputs.op
    while source.type in ("Cast", "Identity"):
        source = source.inputs[0].op
    return tf.cast(source.inputs[0], tf.float32) if source.type == kind else None
