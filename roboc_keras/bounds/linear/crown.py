"""Bounds on every unit by back-substitution (CROWN: Zhang et al., 2018), sound under float32 rounding.

Each value is written as its `center`, which is near its value at the clean image, plus a linear function of
how the activations before it change, plus at most its `error`. That error holds the model's rounding and
that of our own float32 products, which is small because they act on changes alone. The rest is float64.
"""

from typing import Any, NamedTuple

import numpy as np

from roboc_keras.bounds import rounding
from roboc_keras.bounds.linear import maps
from roboc_keras.bounds.linear.budget import Budget
from roboc_keras.bounds.linear.functions import Lines
from roboc_keras.bounds.linear.graph import Activation, Graph, Sum
from roboc_keras.bounds.linear.regions import Region
from roboc_keras.bounds.linear.rows import Rows

_FLOAT64_ERROR = 2.0**-44
_NEAR = 3
"""A bound from intervals within this many clean margins shows that the network was trained for them."""
_FAR = 2000
"""Beyond this many, nearly every unit bends."""
_FORECAST_COST = 5
"""A forecast is made before work of more than this many passes through the network."""


class Band(NamedTuple):
    """How an activation's result changes: (slope ± slope_spread) · its input's change + offset ± spread."""

    slope: np.ndarray
    slope_spread: np.ndarray
    offset: np.ndarray
    spread: np.ndarray


class Bounds:
    """What is known of each node of `graph` for the images within `radius` of `image`.

    Attributes:
        start: The node at which rows end. In Linf, pixelwise layers only turn the box into another box.
        flat: Whether lower lines are as flat as they can be, and not as CROWN chooses them.
        trusted: Whether nothing can overflow. Otherwise the bounds mean nothing.
    """

    def __init__(self, graph: Graph, image: np.ndarray, norm: str, radius: float, budget: Budget) -> None:
        self.graph, self.norm, self.radius, self.budget = graph, norm, rounding.reach(radius), budget
        self.start = graph.pixelwise if norm == "linf" else 0
        image = image.astype(np.float64)
        self.center, self.error = {0: image}, {0: np.zeros_like(image)}
        self.lower, self.upper = (
            {0: np.maximum(image - self.radius, 0)},
            {0: np.minimum(image + self.radius, 1)},
        )
        self.bands: dict[int, Band] = {}
        self._boxes: dict[int, tuple[np.ndarray, np.ndarray]] = {}
        self._tangents: dict[int, Band] = {}
        self.trusted, self.flat = True, False
        for number in range(1, graph.output + 1):
            self._propagate(number)

    def margins(self, label: int, classes: np.ndarray) -> np.ndarray:
        """Upper bounds on the logits of `classes` less that of `label`."""
        output = self.graph.output
        if not self.trusted:
            return np.full(len(classes), np.inf)
        margins = self.upper[output][classes] - self.lower[output][label]
        (left,) = np.nonzero(margins >= -rounding.LEAST_MARGIN)
        for block in self.graph.blocks(output, len(left)):
            rows = self.margin_rows(label, classes[left[block]])
            found = self._upper_bounds(output, rows, np.full(len(rows), -rounding.LEAST_MARGIN))
            margins[left[block]] = np.minimum(margins[left[block]], found)
        return margins

    def is_out_of_reach(self, label: int, rival: int) -> bool:
        """Whether intervals are so loose that nearly all units need tightening, and that is over budget."""
        center, lower, upper = (x[self.graph.output] for x in (self.center, self.lower, self.upper))
        if upper[rival] - lower[label] < _FAR * (center[label] - center[rival]):
            return False
        activations = [node for node in self.graph.nodes if isinstance(node, Activation)]
        return sum(map(self._work_to_tighten, activations)) > self.budget.work

    def choose_slopes(self, label: int, rival: int) -> float:
        """Settle `flat` by the bounds on this margin, and return the bound that results."""
        logits, rivals = self.center[self.graph.output], np.array([rival])
        steep = self.margins(label, rivals)[0]
        if steep > _NEAR * (logits[label] - logits[rival]):
            return steep
        usual, self.bands, self.flat = self.bands, {}, True
        if (flat := self.margins(label, rivals)[0]) > steep:
            self.bands, self.flat = usual, False
        return min(flat, steep)

    def margin_rows(self, label: int, classes: np.ndarray) -> Rows:
        rows = Rows.of_units(self.graph.nodes[self.graph.output].shape, classes)
        rows.values[:, label] = -1
        return rows

    def tighten(self, label: int, rival: int | None) -> None:
        """Bound the input of each activation anew, where it bends.

        With a `rival`, it gives up if the budget or the margin over that class looks out of reach. Nothing is
        `trusted` then.
        """
        self.trusted, changed = True, False
        for number, node in enumerate(self.graph.nodes[: self.graph.output + 1]):
            if number <= self.start:
                self.trusted &= number == 0 or self._is_small(number)
                continue
            if isinstance(node, Activation) and not self._is_exact(node.inputs[0]):
                changed = True
                if rival is not None and not self._is_worth_tightening(number, node, label, rival):
                    self.trusted = False
                    return
                self._tighten_input(node)
            if changed:
                self._propagate(number)
            else:
                self.trusted &= self._is_small(number)

    def region(self) -> Region:
        """How the node `start` may change, flattened."""
        center, lower, upper = (x[self.start].ravel() for x in (self.center, self.lower, self.upper))
        return Region(center - lower, upper - center, self.norm, self.radius)

    def change(self, number: int) -> np.ndarray:
        """The largest size of the linear function in a node's value."""
        center = self.center[number]
        return np.maximum(self.upper[number] - center, center - self.lower[number]) + self.error[number]

    def bends(self, node: Activation) -> np.ndarray:
        return node.function.bends(self.lower[node.inputs[0]], self.upper[node.inputs[0]])

    def _is_exact(self, number: int) -> bool:
        """Whether intervals are already the best bounds: after one product with a box."""
        before = self.graph.nodes[self.start + 1 : number + 1]
        products = [
            node for node in before if isinstance(node, Sum) and not isinstance(node.maps[0], maps.Scale)
        ]
        is_chain = all(isinstance(node, Sum) and len(node.inputs) == 1 for node in before)
        return self.norm == "linf" and is_chain and len(products) <= 1

    def _is_small(self, number: int) -> bool:
        ends = self.upper[number].max(), -self.lower[number].min()
        return bool(np.max([*ends, self.error[number].max() / rounding.gamma(0)]) < rounding.HUGE)

    def _propagate(self, number: int) -> None:
        """Interval arithmetic for one node."""
        node = self.graph.nodes[number]
        if isinstance(node, Sum):
            self._propagate_sum(number, node)
        elif isinstance(node, Activation):
            (source,) = node.inputs
            self.center[number], self.error[number] = node.function(self.center[source]), np.zeros(node.shape)
            self.lower[number], self.upper[number] = node.function.image(
                self.lower[source], self.upper[source]
            )
            self.bands.pop(number, None)
        self._boxes.pop(number, None)
        self.trusted &= self._is_small(number)
        if number == self.start:
            self.error[number] = np.zeros(node.shape)

    def _propagate_sum(self, number: int, node: Sum) -> None:
        centers = np.zeros((2, *node.shape)) + node.bias
        spreads = np.zeros((2, *node.shape))
        for linear, source in zip(node.maps, node.inputs, strict=True):
            lower, upper = self.lower[source], self.upper[source]
            size = np.maximum(upper, -lower)
            # Adding an exact zero rounds nothing, so dead units do not lengthen a product.
            terms = min(node.terms, int(np.count_nonzero(size))) if len(node.maps) == 1 else node.terms
            relative = rounding.gamma(terms + node.fused) if node.terms else _FLOAT64_ERROR
            rounded = relative * size + rounding.TINY * (size > 0)
            # The rows that reach a node from several others are added up, which lengthens our sums.
            ours = rounding.gamma(linear.readers + len(self.graph.nodes)) * self.change(source)
            centers += linear(np.stack([self.center[source], (lower + upper) / 2]))
            spreads += linear.absolute(np.stack([self.error[source] + ours, (upper - lower) / 2]) + rounded)
        if node.terms:
            spreads += relative * node.bias_size + rounding.TINY
        (self.center[number], middle), (self.error[number], radius) = centers, spreads
        self.lower[number], self.upper[number] = middle - radius, middle + radius
        if node.maximum_of:
            for ends in (self.lower, self.upper):
                ends[number] = np.maximum(*(ends[source] for source in node.maximum_of))

    def _tighten_input(self, node: Activation) -> None:
        """First the end that can make a unit linear, and the other end only if that fails."""
        (source,) = node.inputs
        cuts = node.function.cut(self.lower[source], self.upper[source]).ravel()
        toward_cut = np.where(self.center[source].ravel() < cuts, 1.0, -1.0)
        for signs in (toward_cut, -toward_cut):
            (units,) = np.nonzero(self.bends(node).ravel())
            lower, upper = self.lower[source].flatten(), self.upper[source].flatten()
            for block in self.graph.blocks(source, len(units)):
                if self.budget.spent:
                    break
                unit, sign = units[block], signs[units[block]]
                goals = (
                    sign * cuts[unit] if node.function.is_piecewise_linear else np.full(len(unit), -np.inf)
                )
                found = self._upper_bounds(source, Rows.of_units(node.shape, unit, sign), goals)
                upper[unit] = np.minimum(upper[unit], np.where(sign > 0, found, np.inf))
                lower[unit] = np.maximum(lower[unit], np.where(sign < 0, -found, -np.inf))
            self.lower[source], self.upper[source] = lower.reshape(node.shape), upper.reshape(node.shape)

    def _upper_bounds(self, number: int, rows: Rows, goals: np.ndarray) -> np.ndarray:
        """A row is carried back only until the box of some layer puts it below its goal."""
        totals = (
            rows.dot(self.center[number]) + rows.dot(self.error[number], abs(rows.values)) + rounding.TINY
        )
        best, left = np.full(len(rows), np.inf), np.arange(len(rows))

        def visit(number: int, rows: Rows, alone: bool) -> Rows | None:
            nonlocal left
            sizes = abs(rows.values)
            if alone:
                bounds = totals[left] + self._over_box(number, rows, sizes)
                best[left] = np.minimum(best[left], np.where(np.isfinite(bounds), bounds, np.inf))
                going_on = best[left] >= goals[left]
                if number == self.start or not going_on.any():
                    return None
                if going_on.mean() < 0.9:
                    left, rows, sizes = left[going_on], rows[going_on], sizes[going_on]
            offsets, spreads, rows = through(self.band(number), rows, sizes)
            totals[left] += offsets + spreads
            return rows

        self.budget.spend(self.graph.walk(number, rows, self.start, visit))
        return best

    def _over_box(self, number: int, rows: Rows, sizes: np.ndarray) -> np.ndarray:
        """The largest product of each row with a change of this node."""
        center, lower, upper = self.center[number], self.lower[number], self.upper[number]
        if number == 0 and self.norm != "linf":
            flat = rows.values.reshape(len(rows), -1).astype(np.float64)
            down, up = (rows.aligned(x).reshape(-1, flat.shape[1]) for x in (center - lower, upper - center))
            return Region(down, up, self.norm, self.radius).maximum(flat)[0] * (1 + rounding.gamma(0))
        if number not in self._boxes:
            self._boxes[number] = _in_float32(lower - center, upper - center)
        middle, radius = self._boxes[number]
        return rows.dot(middle).astype(np.float64) + rows.dot(radius, sizes)

    def band(self, number: int) -> Band:
        if number not in self.bands:
            node: Any = self.graph.nodes[number]
            (source,) = node.inputs
            lines = node.function.lines(self.lower[source], self.upper[source])
            if self.flat and not node.in_maximum:
                lines = lines._replace(lower_slope=lines.flattest_slope)
            steepest = np.maximum(abs(lines.lower_slope), abs(lines.upper_slope))
            slack = steepest * (
                self.error[source] + rounding.gamma(len(self.graph.nodes)) * self.change(source)
            )
            self.bands[number] = _band(lines, self.center[source], self.center[number], slack)
        return self.bands[number]

    def _work_to_tighten(self, node: Activation) -> float:
        return np.count_nonzero(self.bends(node)) * self.graph.cost(node.inputs[0])

    def _is_worth_tightening(self, number: int, node: Activation, label: int, rival: int) -> bool:
        work = self._work_to_tighten(node)
        if work <= _FORECAST_COST * self.graph.cost(self.graph.output):
            return True
        # Most rows end early, so the work is overstated.
        return work <= 3 * self.budget.work and not self._is_hopeless(number, label, rival)

    def _is_hopeless(self, number: int, label: int, rival: int) -> bool:
        """A forecast: would the margin fail by far, even if no activation from this one on bent at all?"""
        rows = self.margin_rows(label, np.array([rival]))
        total = clean = float(rows.dot(self.center[self.graph.output])[0])

        def visit(at: int, rows: Rows, _: bool) -> Rows | None:
            nonlocal total
            if at == self.start:
                total += self._over_box(at, rows, abs(rows.values))[0]
                return None
            band = self.band(at) if at < number else self._tangent(at)
            offsets, spreads, rows = through(band, rows, abs(rows.values))
            total += offsets[0] + spreads[0]
            return rows

        self.budget.spend(self.graph.walk(self.graph.output, rows, self.start, visit))
        return not total < -clean

    def _tangent(self, number: int) -> Band:
        if number not in self._tangents:
            node: Any = self.graph.nodes[number]
            center = self.center[node.inputs[0]]
            slope = (node.function(center + 1e-2) - node.function(center - 1e-2)) / 2e-2
            self._tangents[number] = Band(slope.astype(np.float32), *np.zeros((3, *node.shape), np.float32))
        return self._tangents[number]


def _band(lines: Lines, center: np.ndarray, result: np.ndarray, slack: np.ndarray) -> Band:
    """`lines` about the point (`center`, `result`), and further apart by `slack`."""
    slack = slack + _FLOAT64_ERROR * abs(result)
    lower = lines.lower_slope * center + lines.lower_offset - result - slack
    upper = lines.upper_slope * center + lines.upper_offset - result + slack
    slopes = (lines.upper_slope + lines.lower_slope) / 2, (lines.upper_slope - lines.lower_slope) / 2
    return Band(slopes[0].astype(np.float32), slopes[1].astype(np.float32), *_in_float32(lower, upper))


def _in_float32(lower: np.ndarray, upper: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The middle and radius of a box, widened by what a float32 product with either can lose."""
    size = np.maximum(upper, -lower)
    radius = (upper - lower) / 2 + 2 * rounding.gamma(int(np.count_nonzero(size))) * size
    return ((lower + upper) / 2).astype(np.float32), radius.astype(np.float32)


def through(band: Band, rows: Rows, sizes: np.ndarray) -> tuple[np.ndarray, np.ndarray, Rows]:
    """Offsets, spreads and rows on an activation's input, whose sum is an upper bound on `rows`.

    `sizes` are the absolute values of the rows, and are overwritten.
    """
    offsets, spreads = rows.dot(band.offset).astype(np.float64), rows.dot(band.spread, sizes)
    sizes *= rows.aligned(band.slope_spread)
    sizes += rows.values * rows.aligned(band.slope)
    return offsets, spreads, rows.with_values(sizes)
