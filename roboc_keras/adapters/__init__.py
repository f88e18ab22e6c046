"""Users' models as classifiers: opening their files, and fitting their inputs and outputs to ours."""

from roboc_keras.adapters.keras_files import load_keras
from roboc_keras.adapters.keras_models import adapt, adapted
from roboc_keras.adapters.ranges import require_input_range

__all__ = ["adapt", "adapted", "load_keras", "require_input_range"]
