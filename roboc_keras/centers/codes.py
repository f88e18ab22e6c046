"""More centres than features, from the binary codes of Kerdock, Gold, and Delsarte and Goethals.

On 2^m features, each group of 2^m centres is a Hadamard matrix whose rows are flipped by the values of one
quadratic form. Centres within a group are orthogonal. Between groups |cosine| is at most 2^(−r/2), where r
is the rank of the difference of the two forms, and these codes are families in which that rank stays high.
"""

import functools

import numpy as np

from roboc_keras.centers import fields
from roboc_keras.centers.hadamard import sylvester


def code(width: int, classes: int) -> np.ndarray:
    """`(width, classes)` distinct centres with entries ±1/√width; `width` is 16 or more."""
    bits = width.bit_length() - 1
    if classes > _capacity(bits):
        raise ValueError(
            f"{width} features hold at most {_capacity(bits):,} classes, not {classes:,}. "
            "Widen the layer before the head."
        )
    _, blocks = _plan(width, classes)
    return np.concatenate([_block(bits, classes) for bits in blocks])[:width] / np.sqrt(width)


def _plan(width: int, classes: int) -> tuple[int, tuple[int, ...]]:
    """A bound on inner products, and the `bits` of the blocks to stack; the last may be cut short."""
    if width == 0:
        return 0, ()
    bits = width.bit_length() - 1
    overlap, blocks = _plan(width - 2**bits, classes)
    stacked = _overlap(bits, classes) + overlap, (bits, *blocks)
    cut_short = _overlap(bits + 1, classes) + 2 ** (bits + 1) - width, (bits + 1,)
    return min(stacked, cut_short)


def _capacity(bits: int) -> int:
    """The number of groups, one for every quadratic form, times the centres in each."""
    return 2 ** (bits * (bits + 1) // 2)


def _field_degree(bits: int) -> int:
    return bits - 1 + bits % 2


def _terms(bits: int, classes: int) -> int:
    """How many field elements it takes to give each group a form of its own."""
    return -(-((classes - 1) >> bits).bit_length() // _field_degree(bits))


def _overlap(bits: int, classes: int) -> int:
    """The largest |inner product| of two columns of `_block`."""
    if bits < 2 or classes > _capacity(bits):
        return 2**bits
    terms = _terms(bits, classes)
    return 2 ** ((bits + 1) // 2 + terms - 1) if terms else 0


def _block(bits: int, classes: int) -> np.ndarray:
    """int8 signs `(2**bits, classes)`. A small block that runs out of codewords repeats them."""
    order, distinct = 2**bits, min(classes, _capacity(bits))
    flips = _forms(bits, distinct) if distinct > order else np.ones((order, 1), np.int8)
    signs = (flips[:, :, None] * sylvester(order, min(order, distinct))[:, None, :]).reshape(order, -1)
    return np.tile(signs, -(-classes // distinct))[:, :classes]


def _forms(bits: int, classes: int) -> np.ndarray:
    """(−1)^form at every point, for each group: int8 `(2**bits, groups)`."""
    degree = _field_degree(bits)
    size = 2**degree
    powers = fields.powers(2, degree)
    logs = np.zeros(size, np.int64)
    logs[powers] = np.arange(size - 1)
    traces = functools.reduce(np.bitwise_xor, (powers[logs * 2**i % (size - 1)] for i in range(degree)))
    points, groups = np.arange(size)[:, None], np.arange(-(-classes // 2**bits))

    def trace(factor: np.ndarray, power: int, exponent: int) -> np.ndarray:
        """Tr(factor^power · x^exponent) at every point x."""
        product = powers[(logs[factor] * power + logs[points] * exponent) % (size - 1)]
        return traces[product] * (factor != 0) * (points != 0)

    factors = [groups // size**term % size for term in range(_terms(bits, classes))]
    exponents = [2**i + 1 for i in range(1, degree // 2 + 1)]
    forms = np.zeros((2**bits // size, size, len(groups)), np.int64)
    if bits % 2 == 0:  # Kerdock's forms take one more bit beside the field element.
        kerdock = factors.pop(0)
        forms += sum(trace(kerdock, exponent, exponent) for exponent in exponents)
        forms[1] += trace(kerdock, 1, 1)
    for factor, exponent in zip(factors, exponents, strict=False):
        forms += trace(factor, 1, exponent)
    return (1 - 2 * (forms % 2)).astype(np.int8).reshape(2**bits, -1)
