"""A training run: its folder, its checkpoints, and the loop that fills them."""

from roboc_keras.runs.config import read_config
from roboc_keras.runs.run import Observer, Run

__all__ = ["Observer", "Run", "read_config"]
