"""A coarse sketch of a set of images, which tells whether many images of another set belong to it.

Each image votes +1 or -1 in a few counters that its key selects, and only the sign of each counter is kept:
a count sketch (Charikar, Chen and Farach-Colton, 2002) of one bit per counter. Images from the set agree with
those signs a little more often than chance. One image is weak evidence, and a few dozen are strong evidence.
"""

import base64
import dataclasses
import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

_VERSION = 1
_VOTES = 8
_FEWEST_BYTES, _MOST_BYTES = 32, 2048
_DEVIATIONS = 4.5  # Unrelated images agree by this many deviations 3 times in a million.


@dataclass(frozen=True)
class Part:
    """The sketch of one split. `held_back` says how a tenth was kept out of it, if one was."""

    split: str
    held_back: str | None
    signs: bytes

    @classmethod
    def of(cls, split: str, held_back: str | None, keys: np.ndarray) -> Part:
        keys = np.unique(keys)
        width = 8 * int(np.clip(len(keys) // 4, _FEWEST_BYTES, _MOST_BYTES))
        counters = sum(np.bincount(places, votes, width) for places, votes in _votes(keys, width))
        return cls(split, held_back, np.packbits(np.greater(counters, 0)).tobytes())

    def recognises(self, keys: np.ndarray) -> bool:
        keys = np.unique(keys)
        signs = np.unpackbits(np.frombuffer(self.signs, np.uint8)) * 2.0 - 1
        agreement = sum(signs[places] @ votes for places, votes in _votes(keys, len(signs)))
        return bool(agreement > _DEVIATIONS * math.sqrt(_VOTES * len(keys)))


@dataclass(frozen=True)
class Sketch:
    """Every split that trained or selected a model, and the stored value that was white in the latest."""

    parts: tuple[Part, ...] = ()
    max_value: float | None = None

    @classmethod
    def from_json(cls, stored: Mapping[str, Any]) -> Sketch:
        try:
            if stored["version"] != _VERSION:
                raise ValueError(f"version {stored['version']} needs a newer roboc_keras")
            parts = tuple(
                Part(part["split"], part["held_back"], base64.b64decode(part["signs"], validate=True))
                for part in stored["parts"]
            )
            if any(len(part.signs) < _FEWEST_BYTES for part in parts):
                raise ValueError("it is cut short")
            return cls(parts, stored["max_value"] and float(stored["max_value"]))
        except (KeyError, TypeError, ValueError) as error:
            raise ValueError(f"The sketch of the model's training data is unreadable: {error!r}.") from error

    def to_json(self) -> dict[str, Any]:
        parts = [
            dataclasses.asdict(part) | {"signs": base64.b64encode(part.signs).decode()}
            for part in dict.fromkeys(self.parts)
        ]
        return {"version": _VERSION, "parts": parts, "max_value": self.max_value}

    def recognising(self, split: str, keys: np.ndarray) -> list[Part]:
        return [part for part in self.parts if part.split == split and part.recognises(keys)]


def _votes(keys: np.ndarray, width: int) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """Each round's counters and votes, from the SplitMix64 sequence that starts at each key."""
    state = keys.astype(np.uint64)
    for _ in range(_VOTES):
        state = state + np.uint64(0x9E3779B97F4A7C15)
        mixed = (state ^ (state >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
        mixed = (mixed ^ (mixed >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
        mixed ^= mixed >> np.uint64(31)
        places = (mixed >> np.uint64(1)) % np.uint64(width)
        yield places.astype(np.int64), (mixed & np.uint64(1)) * 2.0 - 1
