"""Searches for the worst case. Each is called as `attack(classifier, images, labels, seed=0)`."""

from roboc_keras.attacks.base import Attack
from roboc_keras.attacks.pgd import FGSM, PGD, SLIDE, DensePGD

__all__ = ["FGSM", "PGD", "SLIDE", "Attack", "DensePGD"]
