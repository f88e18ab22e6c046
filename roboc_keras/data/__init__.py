"""Datasets by name, from folders, zip archives, CSV tables and `.npz` files, as arrays with random access."""

from roboc_keras.data.dataset import Dataset, Split, as_pixels, count_copies
from roboc_keras.data.lookup import load
from roboc_keras.data.sampling import subset

__all__ = ["Dataset", "Split", "as_pixels", "count_copies", "load", "subset"]
