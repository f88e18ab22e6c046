"""The set that the first values of a network range over, and the largest value of a linear function on it."""

from dataclasses import dataclass

import numpy as np


@dataclass(frozen=True)
class Region:
    """Changes from the clean value, of at most `down` and `up` in each entry and `radius` in the `norm`."""

    down: np.ndarray
    up: np.ndarray
    norm: str
    radius: float

    def maximum(self, coefficients: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """For each row, an upper bound on its product with any change, and the change that gives it.

        `down` and `up` must broadcast against `coefficients`, which is `(rows, entries)`.
        """
        change = (coefficients > 0) * (self.up + self.down) - self.down
        if self.norm == "linf":
            return np.vecdot(coefficients, change), change
        room, gains = abs(change), abs(coefficients)
        moves, unspent = (_within_l2 if self.norm == "l2" else _within_l1)(gains, room, self.radius)
        return np.vecdot(gains, moves) + unspent, np.copysign(moves, change)

    def nearest(self, changes: np.ndarray) -> np.ndarray:
        """Changes in the region that are close to these."""
        changes = changes.clip(-self.down, self.up)
        if self.norm == "linf":
            return changes
        lengths = np.linalg.norm(changes, 2 if self.norm == "l2" else 1, axis=1, keepdims=True)
        return changes * self.radius / np.maximum(lengths, self.radius)


# Both functions put a price on the norm, and move each entry as far as pays at that price. By Lagrange
# duality, the gain plus the price of the unspent norm is an upper bound, whatever the price.


def _within_l2(gains: np.ndarray, room: np.ndarray, radius: float) -> tuple[np.ndarray, np.ndarray]:
    full = room == 0
    for _ in range(3):
        left = np.maximum(radius**2 - np.vecdot(room * full, room), 1e-6 * radius**2)
        price = np.sqrt(np.vecdot(gains * ~full, gains) / left)[:, None]
        full = gains >= price * room
    moves = np.where(full, room, gains / np.where(price > 0, price, 1))
    return moves, price[:, 0] * (radius**2 - np.vecdot(moves, moves)) / 2


def _within_l1(gains: np.ndarray, room: np.ndarray, radius: float) -> tuple[np.ndarray, np.ndarray]:
    order = np.argsort(-gains, axis=1)
    sorted_room = np.take_along_axis(room, order, axis=1)
    left = radius - np.cumsum(sorted_room, axis=1) + sorted_room
    moves = np.empty_like(room)
    np.put_along_axis(moves, order, np.clip(left, 0, sorted_room), axis=1)
    price = np.max(gains * (moves < room), axis=1)
    return moves, price * (radius - moves.sum(axis=1))
