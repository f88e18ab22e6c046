"""Which classifiers have bounds."""

import keras
import tensorflow as tf

from roboc_keras.adapters.keras_models import fitted
from roboc_keras.bounds import intervals, rounding
from roboc_keras.network import Step, graph, read_logits, rule_for


@tf.autograph.experimental.do_not_convert
def obstacle(classifier: keras.Model) -> str | None:
    """A sentence that names the first layer with no interval bound, or None if all have one."""
    if graph.has_graph(classifier):
        try:
            classifier = fitted(classifier, classifier.inputs[0].shape[1:])
        except ValueError as refusal:
            return str(refusal)
    return _obstacle(classifier, read_logits(classifier))


def bounded_steps(classifier: keras.Model) -> list[Step]:
    """The steps from images to logits. Raises ValueError if there is an `obstacle`."""
    steps = read_logits(classifier)
    if reason := _obstacle(classifier, steps):
        raise ValueError(reason)
    return steps


def _obstacle(classifier: keras.Model, steps: list[Step]) -> str | None:
    for step in steps:
        if not (rule_for(intervals.RULES, step.operation) and rule_for(rounding.RULES, step.operation)):
            return f"The {step.source} has no interval bound."
    shape = classifier.outputs[0].shape
    if len(shape) != 2 or shape[1] is None:
        return f"The model {classifier.name!r} gives outputs of shape {shape}, not (batch, classes)."
    return None
