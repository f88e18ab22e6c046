"""What attacks may ask of a classifier."""

import keras


def has_gradients(classifier: keras.Model) -> bool:
    """Whether `classifier` has gradients of its own."""
    return True


def surrogate_of(classifier: keras.Model) -> keras.Model | None:
    """The classifier whose gradients stand in for those that `classifier` lacks, if it was given one."""
    return None
