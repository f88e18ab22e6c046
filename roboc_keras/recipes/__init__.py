"""Named settings, and the classifier and trainer that they describe."""

from roboc_keras.recipes.assembly import build_classifier, build_trainer
from roboc_keras.recipes.methods import METHODS, Method
from roboc_keras.recipes.settings import Settings, resolve

__all__ = ["METHODS", "Method", "Settings", "build_classifier", "build_trainer", "resolve"]
