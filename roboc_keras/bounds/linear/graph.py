"""A network with only two kinds of node: sums of linear maps, and activations."""

from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from roboc_keras.bounds.linear import maps
from roboc_keras.bounds.linear.functions import Function
from roboc_keras.bounds.linear.rows import Rows, Shape

ELEMENT_WORK = 40
"""Work is counted in multiplications within a matrix product. A pass over an array costs this per entry."""
CALL_WORK = 2_000_000
"""What Python adds to each visit of a node."""
_BLOCK_ENTRIES = 2**19


@dataclass(frozen=True, eq=False)
class Node:
    """Node 0, the image, is a plain one."""

    shape: Shape
    inputs: tuple[int, ...]


@dataclass(frozen=True, eq=False)
class Activation(Node):
    function: Function
    in_maximum: bool = False


@dataclass(frozen=True, eq=False)
class Sum(Node):
    """`bias` plus a map of each input.

    Attributes:
        bias_size: The sum of the sizes of the terms that make up `bias`.
        terms: The length of the model's sums here. It is 0 where nothing is rounded.
        fused: The length of a product before this node, into whose sums the model may take it.
        maximum_of: Two nodes, if this is the larger of them.
    """

    maps: tuple[maps.Map, ...]
    terms: int = 0
    fused: int = 0
    bias: Any = 0.0
    bias_size: Any = 0.0
    maximum_of: tuple[int, int] | None = None


class Graph:
    """`nodes` in running order. `output` is the number of the logits."""

    def __init__(self, nodes: list[Node], output: int) -> None:
        self.nodes, self.output = nodes, output
        self.pixelwise = self._pixelwise()
        """The last node of a chain from the image in which each unit depends on its own pixel alone."""
        self._costs: dict[int, tuple[float, int]] = {}

    def walk(
        self, number: int, rows: Rows, last: int, visit: Callable[[int, Rows, bool], Rows | None]
    ) -> float:
        """Carry `rows` back from a node to the node `last`. Returns the work that this took.

        `visit(number, rows, alone)` is called at `last` and at each activation, where it returns the rows on
        the activation's input, or None for none. `alone` says that no rows are waiting at another node.
        """
        waiting, work = {number: rows}, 0.0
        while waiting:
            node, rows = self.nodes[number := max(waiting)], waiting.pop(number)
            if isinstance(node, Sum) and number > last:
                results = [linear.transposed(rows) for linear in node.maps]
                for linear, result in zip(node.maps, results, strict=True):
                    work += rows.values.size * linear.products + result.values.size * 2 * ELEMENT_WORK
            else:
                result_or_none = visit(number, rows, not waiting)
                results = [] if result_or_none is None else [result_or_none]
                work += rows.values.size * 4 * ELEMENT_WORK
            work += CALL_WORK * (len(rows) > 1)
            for source, result in zip(node.inputs if number > last else (), results, strict=False):
                waiting[source] = waiting[source] + result if source in waiting else result
        return work

    def cost(self, number: int) -> float:
        """The work of carrying the row of one unit from this node to the image."""
        return self._measured(number)[0]

    def blocks(self, number: int, count: int) -> list[slice]:
        """How to divide `count` rows of this node, so that their arrays stay in the processor's cache."""
        size = max(_BLOCK_ENTRIES // self._measured(number)[1], 4)
        return [slice(start, start + size) for start in range(0, count, size)]

    def run_pixelwise(self, image: np.ndarray) -> np.ndarray:
        """The value of the node `pixelwise`."""
        for node in self.nodes[1 : self.pixelwise + 1]:
            if isinstance(node, Sum):
                image = node.maps[0](image[None])[0] + node.bias
            elif isinstance(node, Activation):
                image = node.function(image)
        return image

    def _measured(self, number: int) -> tuple[float, int]:
        if number not in self._costs:
            first = Rows.of_units(self.nodes[number].shape, np.zeros(1, int))
            widths = [first.values.size]

            def visit(_: int, rows: Rows, alone: bool) -> Rows:
                widths.append(rows.values.size)
                return rows

            self._costs[number] = self.walk(number, first, 0, visit), max(widths)
        return self._costs[number]

    def _pixelwise(self) -> int:
        readers = Counter(source for node in self.nodes for source in node.inputs)
        for number, node in enumerate(self.nodes[1 : self.output + 1]):
            mixes = isinstance(node, Sum) and not isinstance(node.maps[0], maps.Scale | maps.Reshape)
            if mixes or node.inputs != (number,) or readers[number] > 1 or number + 1 == self.output:
                return number
        return 0
