"""Users' models as classifiers: opening their files, and fitting their inputs and outputs to ours."""

from roboc_keras.adapters.bridge import has_gradients, surrogate_of
from roboc_keras.adapters.keras_files import load_keras
from roboc_keras.adapters.keras_models import adapt, adapted
from roboc_keras.adapters.model_files import SUFFIXES, file_of, load
from roboc_keras.adapters.ranges import require_input_range

__all__ = [
    "SUFFIXES",
    "adapt",
    "adapted",
    "file_of",
    "has_gradients",
    "load",
    "load_keras",
    "require_input_range",
    "surrogate_of",
]
