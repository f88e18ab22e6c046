"""A network as data: a list of steps, each a plain operation with its weights and its shape.

`read` makes that list from a Keras model. Fast execution, intervals, rounding and pruning are interpreters
of it: each has a table from the type of an operation to a rule.
"""

from roboc_keras.network.importer import read, read_logits
from roboc_keras.network.steps import Rules, Step, interpret, rule_for

__all__ = ["Rules", "Step", "interpret", "read", "read_logits", "rule_for"]
