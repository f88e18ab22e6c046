"""Find a classifier's head, take the model beneath it, or give a model an orthogonal one."""

from roboc_keras.heads.parts import class_names, encoder, head
from roboc_keras.heads.swap import with_orthogonal_head

__all__ = ["class_names", "encoder", "head", "with_orthogonal_head"]
