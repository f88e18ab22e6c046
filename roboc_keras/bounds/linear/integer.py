"""A reduced network of ReLUs as a mixed-integer programme (Tjeng et al., 2019), for HiGHS.

Thousands of units that each read a few pixels leave thousands of small gaps. Splitting closes them one at a
time, and a solver's cutting planes close them together.
"""

import numpy as np
from scipy import optimize, sparse

from roboc_keras.bounds import rounding
from roboc_keras.bounds.linear.functions import Kink
from roboc_keras.bounds.linear.reduced import Affine, Reduced

_MOST_INPUTS = 16
"""For each unit, on average. With more, HiGHS is slower than splitting."""
_RELATIVE_MARGIN = 1e-5
"""HiGHS works to within 1e-6. Each sum may move by this share of 1 + the sizes of all of its terms."""
_SMALLEST_WEIGHT = 1e-8
"""HiGHS drops weights below 1e-9, so each counts as at least this in that size."""
_INFEASIBLE = "The problem is infeasible."
"""The status number would not do: SciPy gives the same one to a model that HiGHS refuses."""


def suits(network: Reduced) -> bool:
    relus = all(isinstance(f, Kink) and not f.slope.any() for _, _, f in network.layers)
    inputs = sum(layer.inputs.weights.size for layer in network.layers)
    return relus and network.region.norm == "linf" and 0 < inputs <= _MOST_INPUTS * len(network.lower)


def solve(network: Reduced, rival: int, seconds: float) -> tuple[bool, np.ndarray | None]:
    """Whether that margin is proved negative, and else changes of the pixels that may be adversarial.

    The unknowns are the variables, and for each unit a switch that is 1 where the unit is active.
    """
    units, pixels = len(network.lower), network.pixels
    lower, upper = np.minimum(network.lower, 0.0, dtype=float), np.maximum(network.upper, 0.0, dtype=float)
    least = np.concatenate([-network.region.down, np.zeros(2 * units)])
    most = np.concatenate([network.region.up, upper, np.ones(units)])

    def widened(affine: Affine) -> Affine:
        weights = sparse.csr_array(affine.weights, dtype=float, copy=True)
        weights.resize(len(affine.offset), len(most))
        sizes = np.maximum(most, -least)
        slack = _RELATIVE_MARGIN * (1 + abs(weights) @ sizes) + _SMALLEST_WEIGHT * ((weights != 0) @ sizes)
        return Affine(weights, affine.offset, affine.error + slack)

    matrices, offsets, errors = zip(*(widened(layer.inputs) for layer in network.layers), strict=True)
    inputs, offset, error = sparse.vstack(matrices), np.concatenate(offsets), np.concatenate(errors)
    results, switches = (sparse.eye_array(units, len(most), k=pixels + k) for k in (0, units))
    margin = widened(network.margins.rows(np.array([rival])))
    at_most = [
        (inputs - results, error - offset),
        (results - inputs - sparse.diags_array(lower) @ switches, error + offset - lower),
        (results - sparse.diags_array(upper) @ switches, np.full(units, _RELATIVE_MARGIN)),
        (-margin.weights, margin.offset + margin.error + rounding.LEAST_MARGIN),
    ]
    found = optimize.milp(
        -margin.weights.toarray()[0],
        constraints=[optimize.LinearConstraint(matrix, ub=limit) for matrix, limit in at_most],
        integrality=np.arange(len(most)) >= pixels + units,
        bounds=optimize.Bounds(least, most),
        options={"time_limit": max(seconds, 0), "mip_rel_gap": 0.01},
    )
    return found.message.startswith(_INFEASIBLE), None if found.x is None else found.x[None, :pixels]
