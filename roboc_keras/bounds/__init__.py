"""Proofs that no image near a given one is misclassified. `docs/certificates.md` says what they cover."""

from roboc_keras.bounds.certificates import certified, certify
from roboc_keras.bounds.coverage import obstacle
from roboc_keras.bounds.linear.lowering import TooLarge
from roboc_keras.bounds.pruning import without_dead_units
from roboc_keras.bounds.training import margin_bounds
from roboc_keras.bounds.verifier import Verifier, verify

__all__ = [
    "TooLarge",
    "Verifier",
    "certified",
    "certify",
    "margin_bounds",
    "obstacle",
    "verify",
    "without_dead_units",
]
