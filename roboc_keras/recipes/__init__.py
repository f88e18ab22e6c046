"""Named settings, and the classifier and trainer that they describe."""

from roboc_keras.recipes import named
from roboc_keras.recipes.assembly import build_classifier, build_trainer
from roboc_keras.recipes.choice import Facts, resolve
from roboc_keras.recipes.methods import METHODS, Method
from roboc_keras.recipes.settings import Settings

__all__ = ["METHODS", "Facts", "Method", "Settings", "build_classifier", "build_trainer", "named", "resolve"]
