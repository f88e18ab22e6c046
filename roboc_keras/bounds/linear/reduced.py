"""The network of one example, reduced to the units that bend within its region and that reach a margin.

All other units are linear there, so the input of each kept unit is a linear function of the *variables*: the
changes of the pixels, followed by the results of the kept units.
"""

import math
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
from scipy import sparse

from roboc_keras.bounds import rounding
from roboc_keras.bounds.linear.crown import Band, Bounds, through
from roboc_keras.bounds.linear.functions import Function, Lines
from roboc_keras.bounds.linear.graph import CALL_WORK, ELEMENT_WORK, Activation
from roboc_keras.bounds.linear.regions import Region
from roboc_keras.bounds.linear.rows import Rows

MOST_COEFFICIENTS = 2**23
_SPARSE_WORK = 16
"""The work of a multiplication in a sparse matrix."""


class Affine(NamedTuple):
    """Each row's value is within `error` of `weights` · variables + `offset`. `weights` may be sparse."""

    weights: Any
    offset: np.ndarray
    error: np.ndarray

    def __call__(self, variables: np.ndarray) -> np.ndarray:
        return variables[:, : self.weights.shape[1]] @ self.weights.T + self.offset.astype(variables.dtype)

    def rows(self, indices: np.ndarray, signs: np.ndarray | int = 1) -> Affine:
        """These rows, dense, each times its sign."""
        weights = self.weights[indices]
        weights = (weights.toarray() if sparse.issparse(weights) else weights) * np.reshape(signs, (-1, 1))
        return Affine(weights.astype(np.float32), self.offset[indices] * signs, self.error[indices])


class Layer(NamedTuple):
    units: slice
    inputs: Affine
    function: Function


@dataclass(frozen=True, eq=False)
class Reduced:
    """`lower` and `upper` bound the input of each unit. `margins` has a row for each class that is left."""

    region: Region
    layers: tuple[Layer, ...]
    lower: np.ndarray
    upper: np.ndarray
    margins: Affine
    flat: bool
    """As `Bounds.flat`."""

    @property
    def pixels(self) -> int:
        return len(self.region.up)

    @cached_property
    def work(self) -> tuple[float, float]:
        """Of a pass backwards and forwards: the part that is fixed, and the part for each row."""
        matrices = [layer.inputs.weights for layer in self.layers]
        products = sum(matrix.size * (_SPARSE_WORK if sparse.issparse(matrix) else 1) for matrix in matrices)
        entries = 8 * len(self.lower) + sum(matrix.shape[1] for matrix in matrices) // 2 + self.pixels
        return CALL_WORK * (2 + len(matrices)) + 8 * products, 2 * products + ELEMENT_WORK * entries

    def first(self, layers: int) -> Reduced:
        count = self.layers[layers].units.start
        return replace(self, layers=self.layers[:layers], lower=self.lower[:count], upper=self.upper[:count])

    def lines(self, lower: np.ndarray, upper: np.ndarray) -> Lines:
        """For `(rows, units)` ranges."""
        parts = [f.lines(lower[:, units], upper[:, units]) for units, _, f in self.layers]
        return Lines(*map(np.hstack, zip(*parts, strict=True))) if parts else Lines(*[lower] * 6)

    def per_unit(self, method: str, *arrays: np.ndarray) -> np.ndarray:
        """That method of each unit's function, on `(rows, units)` arrays."""
        parts = [getattr(f, method)(*(x[:, units] for x in arrays)) for units, _, f in self.layers]
        return np.hstack(parts) if parts else arrays[0]

    def run(self, changes: np.ndarray) -> np.ndarray:
        """The margins for `(rows, pixels)` changes."""
        variables = np.hstack([changes, np.zeros((len(changes), len(self.lower)))], dtype=np.float32)
        for units, affine, function in self.layers:
            variables[:, self.pixels :][:, units] = function(affine(variables))
        return self.margins(variables)


def reduced(bounds: Bounds, label: int, classes: np.ndarray) -> Reduced | None:
    """None if it would exceed the budget or `MOST_COEFFICIENTS`."""
    try:
        return _Reduction(bounds).network(label, classes)
    except _TooCostly:
        return None


class _TooCostly(Exception):
    pass


class _Reduction:
    """Every unit that bends is numbered. Those that no row needs are left out at the end."""

    def __init__(self, bounds: Bounds) -> None:
        self.bounds, self.graph, self.coefficients = bounds, bounds.graph, 0
        shape = self.graph.nodes[bounds.start].shape
        self.pixels = math.prod(shape)
        self.numbers = {bounds.start: np.arange(self.pixels).reshape(shape)}
        self.bands: dict[int, Band] = {}
        self.activations: dict[int, Activation] = {}
        centers = [np.zeros(self.pixels)]
        for number, node in enumerate(self.graph.nodes):
            if number > bounds.start and isinstance(node, Activation):
                bends, band = bounds.bends(node), bounds.band(number)
                ranks = np.cumsum(bends).reshape(node.shape) - 1 + sum(map(len, centers))
                self.activations[number], self.numbers[number] = node, np.where(bends, ranks, -1)
                centers.append(bounds.center[number][bends])
                spread = band.spread + 1.1 * abs(band.slope_spread) * bounds.change(node.inputs[0])
                fields = band.slope, np.zeros(node.shape), band.offset, spread
                self.bands[number] = Band(*(np.where(bends, 0, x).astype(np.float32) for x in fields))
        self.centers = np.concatenate(centers)
        self.needed = np.arange(len(self.centers)) < self.pixels

    def network(self, label: int, classes: np.ndarray) -> Reduced:
        bounds, graph = self.bounds, self.graph
        blocks = (
            bounds.margin_rows(label, classes[block]) for block in graph.blocks(graph.output, len(classes))
        )
        margins, found = self._expanded(graph.output, blocks), []
        for number, node in reversed(self.activations.items()):
            numbers, (source,) = self.numbers[number].ravel(), node.inputs
            (units,) = np.nonzero((numbers >= 0) & self.needed[numbers])
            if len(units) * graph.cost(source) > bounds.budget.work:
                raise _TooCostly
            if len(units):
                blocks = (
                    Rows.of_units(node.shape, units[block]) for block in graph.blocks(source, len(units))
                )
                found.append((node, units, self._expanded(source, blocks)))
        layers, ends, count = [], [np.empty((2, 0))], 0
        for node, units, inputs in reversed(found):
            span = slice(count, count + len(units))
            layers.append(Layer(span, self._narrowed(inputs, count), node.function.of_units(units)))
            ends.append(np.stack([x[node.inputs[0]].ravel()[units] for x in (bounds.lower, bounds.upper)]))
            count = span.stop
        return Reduced(
            bounds.region(),
            tuple(layers),
            *outwards(*np.hstack(ends)),
            self._narrowed(margins, count),
            bounds.flat,
        )

    def _expanded(self, number: int, blocks: Any) -> Affine:
        """Blocks of rows on a node, as functions of the variables."""
        entries: list[tuple[np.ndarray, ...]] = []
        offsets: list[np.ndarray] = []
        errors: list[np.ndarray] = []

        def visit(at: int, rows: Rows, _: bool) -> Rows | None:
            numbers = np.broadcast_to(rows.aligned(self.numbers[at]), rows.values.shape)
            picked = (rows.values != 0) & (rows.aligned(self.numbers[at]) >= 0)
            counts = np.count_nonzero(picked.reshape(len(rows), -1), axis=1)
            entries.append(
                (rows.values[picked], np.repeat(indices, counts), numbers[picked].astype(np.int32))
            )
            self.coefficients += counts.sum()
            self.bounds.budget.spend(30 * ELEMENT_WORK * counts.sum())
            if at == self.bounds.start:
                return None
            offset, spread, rows = through(self.bands[at], rows, abs(rows.values))
            offsets[-1] += offset
            errors[-1] += spread
            return rows

        for rows in blocks:
            indices = np.arange(len(rows), dtype=np.int32) + sum(map(len, offsets))
            offsets.append(rows.dot(self.bounds.center[number]))
            errors.append(rows.dot(self.bounds.error[number], abs(rows.values)) + rounding.TINY)
            self.bounds.budget.spend(self.graph.walk(number, rows, self.bounds.start, visit))
            if self.bounds.budget.spent or self.coefficients > MOST_COEFFICIENTS:
                raise _TooCostly
        values, row, column = map(np.concatenate, zip(*entries, strict=True))
        self.needed[column] = True
        weights = sparse.coo_array((values, (row, column)), (sum(map(len, offsets)), len(self.centers)))
        # The rows act on changes of the units' results, and the variables are the results themselves.
        return Affine(weights, np.concatenate(offsets) - weights @ self.centers, np.concatenate(errors))

    def _narrowed(self, affine: Affine, units: int) -> Affine:
        """`affine` on the pixels and the first `units` of the needed units, in the faster form of matrix."""
        wide, shape = affine.weights, (len(affine.offset), self.pixels + units)
        weights = sparse.coo_array((wide.data, (wide.row, (np.cumsum(self.needed) - 1)[wide.col])), shape)
        is_sparse = _SPARSE_WORK * weights.nnz + CALL_WORK / 100 < math.prod(shape)
        return affine._replace(weights=weights.tocsr() if is_sparse else weights.toarray())


def outwards(lower: np.ndarray, upper: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """A range in float32 that holds this one."""
    infinity = np.float32(np.inf)
    return np.nextafter(lower.astype(np.float32), -infinity), np.nextafter(upper.astype(np.float32), infinity)
