"""A model as a function that runs its steps."""

from collections.abc import Callable
from functools import partial

import keras
import tensorflow as tf

from roboc_keras import network
from roboc_keras.forward.batches import allowing_empty_batch
from roboc_keras.forward.execution import STOCK_GRADIENTS, execute
from roboc_keras.forward.normalization import normalize_batch
from roboc_keras.forward.rewrites import embedded, optimised, shortened, with_winograd
from roboc_keras.internals.tensorflow import is_tracing_within
from roboc_keras.network import Rules, Step, endings, graph
from roboc_keras.network.operations import BatchNorm

Function = Callable[[tf.Tensor], tf.Tensor]


@tf.autograph.experimental.do_not_convert
def forward(model: keras.Model, *, dtype: str = "float32", training: bool = False) -> Function:
    """`model` as a function from float32 to float32, differentiable to its input and its weights.

    Convolutions and dense layers compute in `dtype`, while the model stays float32. Subclassed models and
    layers that we do not know are simply called. With `training`, Dropout and BatchNorm act as in `fit`.

    The function reads the weights whenever it runs, with one exception, made for attacks: if you call
    `forward` in a `tf.function` and use the result in a loop there, the weights are read, folded and cast
    once, before the loop. So a loop that changes or differentiates weights should call `forward` itself.
    """
    return _runner(model, dtype, training, beneath_squash=False)


@tf.autograph.experimental.do_not_convert
def logits(model: keras.Model, *, dtype: str = "float32", training: bool = False) -> Function:
    """As `forward`, but beneath a final softmax or sigmoid, where gradients do not vanish."""
    run = _runner(model, dtype, training, beneath_squash=True)
    if tf.inside_function() or not endings.needs_tracing(network.read(model, penalties=True)):
        return run
    traced = tf.function(run, autograph=False, reduce_retracing=True)
    return lambda images: traced(images) if tf.executing_eagerly() else run(images)


def frozen_logits(model: keras.Model, *, in_branch: bool = False) -> Function:
    """As `logits`, for export: call this eagerly, and any graph of the result keeps the present weights.

    A final sigmoid stays. Set `in_branch` to call the result inside a `tf.cond`.
    """
    folded, rules = shortened(network.read_logits(model)), STOCK_GRADIENTS if in_branch else {}
    return lambda images: _exported(model, embedded(folded), images, rules)


def live_logits(model: keras.Model) -> Function:
    """As `frozen_logits`, for a model whose weights are too large to lie in a graph."""
    return lambda images: _exported(model, network.read_logits(model), images, {})


def _exported(model: keras.Model, steps: list[Step], images: tf.Tensor, rules: Rules) -> tf.Tensor:
    steps, images = optimised(steps, "float32"), graph.as_input(model, images)
    return allowing_empty_batch(lambda batch: endings.beneath_softmax(execute(steps, batch, rules)), images)


def _runner(model: keras.Model, dtype: str, training: bool, *, beneath_squash: bool) -> Function:
    def prepare() -> list[Step]:
        steps = network.read(model, training=training, penalties=True)
        return with_winograd(optimised(endings.without_softmax(steps) if beneath_squash else steps, dtype))

    # Steps that are prepared now serve every loop inside the graph that is being traced.
    outer = tf.compat.v1.get_default_graph() if tf.inside_function() and not training else None
    hoisted = prepare() if outer else []

    @tf.autograph.experimental.do_not_convert
    def run(images: tf.Tensor) -> tf.Tensor:
        images = graph.as_input(model, tf.cast(images, tf.float32))
        in_loop = outer is not None and is_tracing_within(outer)
        steps = hoisted if in_loop else prepare()
        # The example that stands in for an empty batch must not reach the moving statistics.
        rules: Rules = {BatchNorm: partial(normalize_batch, update=in_loop or tf.size(images) > 0)}
        finish = endings.beneath_squash if beneath_squash else tf.identity
        return allowing_empty_batch(lambda batch: finish(execute(steps, batch, rules)), images)

    return run
