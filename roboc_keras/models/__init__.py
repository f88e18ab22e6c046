"""Ready-made classifiers: images in [0, 1] in, logits out."""

from roboc_keras.models.certified import certified_cnn
from roboc_keras.models.convnets import small_cnn, strided_cnn
from roboc_keras.models.resnets import resnet32
from roboc_keras.models.shipped import pretrained
from roboc_keras.models.wide import wide_cnn

__all__ = ["certified_cnn", "pretrained", "resnet32", "small_cnn", "strided_cnn", "wide_cnn"]
