"""Datasets by name, from class folders and from `.npz` files, as arrays with random access."""

from roboc_keras.data.dataset import Dataset, Split, as_pixels
from roboc_keras.data.loading import load

__all__ = ["Dataset", "Split", "as_pixels", "load"]
