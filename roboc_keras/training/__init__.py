"""The adversarial trainer and its parts."""

from roboc_keras.training.augmentation import ShiftAndFlip
from roboc_keras.training.muon import Muon
from roboc_keras.training.optimizers import FusedAdamW, MomentumSGD, Trapezoid
from roboc_keras.training.trainer import AdversarialTrainer

__all__ = ["AdversarialTrainer", "FusedAdamW", "MomentumSGD", "Muon", "ShiftAndFlip", "Trapezoid"]
