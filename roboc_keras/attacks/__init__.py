"""Searches for the worst case. Each is called as `attack(classifier, images, labels, seed=0)`."""

from roboc_keras.attacks.apgd import APGD
from roboc_keras.attacks.base import Attack
from roboc_keras.attacks.carlini_wagner import CarliniWagner
from roboc_keras.attacks.cleverhans import CleverhansFGM, CleverhansPGD
from roboc_keras.attacks.deepfool import DeepFool
from roboc_keras.attacks.examples import Examples
from roboc_keras.attacks.fab import FAB
from roboc_keras.attacks.functions import as_attack
from roboc_keras.attacks.pgd import FGSM, PGD, SLIDE, DensePGD
from roboc_keras.attacks.square import Square

__all__ = [
    "APGD",
    "FAB",
    "FGSM",
    "PGD",
    "SLIDE",
    "Attack",
    "CarliniWagner",
    "CleverhansFGM",
    "CleverhansPGD",
    "DeepFool",
    "DensePGD",
    "Examples",
    "Square",
    "as_attack",
]
