"""Operations wired into a network, and the one loop that every interpreter runs."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

from roboc_keras.network.operations import Operation

Rules = Mapping[type, Callable[..., Any]]
"""An interpreter's table. The rule for a base class serves each operation that has none of its own."""


@dataclass(frozen=True)
class Step:
    """One operation of a network. Value 0 is the input, and value `n + 1` the result of step `n`."""

    operation: Operation
    inputs: tuple[int, ...]
    shape: tuple[Any, ...]
    """Of the result, without the batch. None is a free size. It is empty for a model that was not opened."""
    source: str
    """Where it came from, as the subject of a message: "layer 'dense' (Dense)"."""


def rule_for(rules: Rules, operation: Operation) -> Any:
    """The rule of `operation`, or None if the table has none."""
    return next((rules[kind] for kind in type(operation).__mro__ if kind in rules), None)


def interpret[Value](steps: list[Step], first: Value, apply: Callable[..., Value]) -> Value:
    """The last value, where value 0 is `first` and each step gives `apply(operation, *its inputs)`.

    A value is dropped after its last use, so that eager execution frees its memory.
    """
    last_reader = {number: result for result, step in enumerate(steps, 1) for number in step.inputs}
    values = {0: first}
    for result, step in enumerate(steps, 1):
        values[result] = apply(step.operation, *(values[number] for number in step.inputs))
        for number in step.inputs:
            if last_reader[number] == result:
                values.pop(number, None)
    return values[len(steps)]
