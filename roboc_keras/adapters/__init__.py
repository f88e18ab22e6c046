"""Users' models as classifiers: opening their files, and fitting their inputs and outputs to ours."""

from roboc_keras.adapters.any_model import SUFFIXES, adapt, adapted, file_of, open_model
from roboc_keras.adapters.bridge import (
    Bridge,
    can_run_in_graph,
    has_gradients,
    require_keras,
    require_unrounded_scores,
    surrogate_of,
    weights_of,
)
from roboc_keras.adapters.callbacks import original_errors
from roboc_keras.adapters.keras_files import load_keras
from roboc_keras.adapters.ranges import require_input_range

__all__ = [
    "SUFFIXES",
    "Bridge",
    "adapt",
    "adapted",
    "can_run_in_graph",
    "file_of",
    "has_gradients",
    "load_keras",
    "open_model",
    "original_errors",
    "require_input_range",
    "require_keras",
    "require_unrounded_scores",
    "surrogate_of",
    "weights_of",
]
