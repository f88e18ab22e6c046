"""Export a classifier for TensorFlow Serving."""

from roboc_keras.serving.versions import export

__all__ = ["export"]
