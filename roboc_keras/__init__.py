"""Train image classifiers that withstand adversarial inputs, and find out whether they really do.

A *classifier* is any Keras model from float images in [0, 1] to logits.
"""

from roboc_keras import (
    adapters,
    attacks,
    balls,
    bounds,
    centers,
    data,
    forward,
    layers,
    models,
    objectives,
    provenance,
    recipes,
    runs,
    training,
)
from roboc_keras.adapters import adapt
from roboc_keras.balls import L1, L2, Linf
from roboc_keras.evaluation import Report, evaluate
from roboc_keras.heads import class_names, encoder, with_orthogonal_head
from roboc_keras.layers import OrthogonalDense
from roboc_keras.losses import CompactnessLoss
from roboc_keras.serving import export
from roboc_keras.training import AdversarialTrainer

__all__ = [
    "L1",
    "L2",
    "AdversarialTrainer",
    "CompactnessLoss",
    "Linf",
    "OrthogonalDense",
    "Report",
    "adapt",
    "adapters",
    "attacks",
    "balls",
    "bounds",
    "centers",
    "class_names",
    "data",
    "encoder",
    "evaluate",
    "export",
    "forward",
    "layers",
    "models",
    "objectives",
    "provenance",
    "recipes",
    "runs",
    "training",
    "with_orthogonal_head",
]
