"""Orthonormal columns of any length, cut from Hadamard matrices. Only the columns asked for are built."""

import functools
import itertools

import numpy as np

from roboc_keras.centers import fields


def orthonormal(width: int, classes: int) -> np.ndarray:
    """`(width, classes)` orthonormal columns with no zero entry; `classes <= width`.

    Every entry is ±1/√width where Hadamard blocks add up to `width`. Otherwise we start from the next
    length where they do and remove the spare rows, which leaves the entries near that size.
    """
    spare, orders = next(
        (spare, orders) for spare in itertools.count() if (orders := _stack(width + spare, classes + spare))
    )
    columns = np.concatenate([_hadamard(order, classes + spare) for order in orders]) / np.sqrt(width + spare)
    for _ in range(spare):
        # The reflection that takes the first column to an axis clears the first row of all the others.
        corner = columns[0, 0]
        columns = columns[1:, 1:] - np.outer(columns[1:, 0], columns[0, 1:]) / (corner + np.sign(corner))
    return columns


def sylvester(order: int, count: int) -> np.ndarray:
    """The first `count` columns of M ← [[M, −M], [M, M]], as int8 signs; `order` is a power of two."""
    signs = np.ones((1, 1), np.int8)
    while len(signs) < min(order, count):
        more = signs[:, : count - signs.shape[1]]
        signs = np.concatenate([np.concatenate([signs, half], axis=1) for half in (-more, more)])
    return np.tile(signs, (order // len(signs), 1))  # Further doublings add no column.


@functools.cache
def _stack(width: int, count: int) -> tuple[int, ...]:
    """Orders of Hadamard matrices, each at least `count`, that add up to `width`; empty if there are none."""
    if width % {1: 1, 2: 2}.get(count, 4):
        return ()
    if _core(width):
        return (width,)
    for order in range(width - count, count - 1, -1):
        if _core(order) and (rest := _stack(width - order, count)):
            return (order, *rest)
    return ()


def _core(order: int) -> int | None:
    """The least order, 1 or one of Paley's, from which doubling reaches `order`."""
    core = order // (order & -order)
    while core <= order:
        if core == 1 or _is_first_kind(core) or (core % 8 == 4 and fields.prime_power(core // 2 - 1)):
            return core
        core *= 2
    return None


def _is_first_kind(order: int) -> bool:
    return order % 4 == 0 and fields.prime_power(order - 1) is not None


def _hadamard(order: int, count: int) -> np.ndarray:
    core = _core(order)
    assert core is not None
    if core == 1:
        return sylvester(order, count)
    doubling = sylvester(order // core, -(-count // core))
    return np.kron(doubling, _paley(core, min(core, count)))[:, :count]


def _paley(order: int, count: int) -> np.ndarray:
    """Paley's (1933) two constructions, of orders q + 1 and 2(q + 1) for a field of q elements."""
    if _is_first_kind(order):
        return _conference(order, count) + np.eye(order, count, dtype=np.int8)
    conference = _conference(order // 2, -(-count // 2))
    off_diagonal, diagonal = np.array([[[1, 1], [1, -1]], [[1, -1], [-1, -1]]], np.int8)
    return (np.kron(conference, off_diagonal) + np.kron(conference == 0, diagonal))[:, :count]


def _conference(order: int, count: int) -> np.ndarray:
    """Orthogonal columns with zeros on the diagonal: elsewhere, +1 if row − column is a square, or −1."""
    field = fields.prime_power(order - 1)
    assert field is not None
    character = np.zeros(order - 1, np.int8)
    character[fields.powers(*field)] = np.resize([1, -1], order - 2)
    elements = np.arange(order - 1, dtype=np.int32)
    matrix = np.ones((order, count), np.int8)
    matrix[0, 0] = 0
    matrix[1:, 0] = -1 if order % 4 == 0 else 1
    matrix[1:, 1:] = character[fields.subtract(elements[:, None], elements[: count - 1], *field)]
    return matrix
