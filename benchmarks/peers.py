"""A tuned PyTorch copy of a Keras network, so that peers are timed at their best on the same weights."""

import keras
import numpy as np
import torch
from keras import layers
from torch import nn


def torch_twin(model: keras.Model) -> nn.Module:
    """A chain of layers as a module from NCHW images to logits: channels-last, frozen, in inference mode."""
    modules = [module for layer in model.layers for module in _translate(layer)]
    for index in range(len(modules) - 1):
        # A rising activation commutes with max pooling, after which it has a quarter of the work.
        if isinstance(modules[index], nn.ReLU | nn.LeakyReLU) and isinstance(
            modules[index + 1], nn.MaxPool2d
        ):
            modules[index : index + 2] = modules[index + 1], modules[index]
    twin = nn.Sequential(_Apply(lambda x: x.contiguous(memory_format=torch.channels_last)), *modules)
    return twin.to(memory_format=torch.channels_last).requires_grad_(False).eval()


def to_torch(images: np.ndarray) -> torch.Tensor:
    """NHWC as NCHW."""
    return _tensor(images).permute(0, 3, 1, 2).contiguous()


def from_torch(images: torch.Tensor) -> np.ndarray:
    """NCHW as NHWC."""
    return images.detach().permute(0, 2, 3, 1).numpy()


class _Apply(nn.Module):
    def __init__(self, function) -> None:
        super().__init__()
        self.forward = function


def _translate(layer: keras.Layer) -> list[nn.Module]:
    match layer:
        case layers.InputLayer() | layers.Identity():
            return []
        case layers.Dropout():
            return [nn.Dropout(layer.rate)]
        case layers.Rescaling():
            scale, offset = (_tensor(value).reshape(-1, 1, 1) for value in (layer.scale, layer.offset))
            return [_Apply(lambda x: torch.addcmul(offset, x, scale))]
        case layers.Conv2D() if layer.dilation_rate == (1, 1) and layer.groups == 1:
            return [*_convolution(layer), *_activation(layer)]
        case layers.MaxPooling2D() if layer.padding == "valid":
            return [nn.MaxPool2d(layer.pool_size, layer.strides)]
        case layers.Flatten():
            return [_Apply(lambda x: x.permute(0, 2, 3, 1).flatten(1))]
        case layers.ReLU() if layer.max_value is None and not layer.threshold and not layer.negative_slope:
            return [nn.ReLU(inplace=True)]
        case layers.LeakyReLU():
            return [nn.LeakyReLU(layer.negative_slope, inplace=True)]
        case layers.PReLU() if layer.alpha.numpy().size == layer.alpha.shape[-1]:
            return [_holding(nn.PReLU(layer.alpha.shape[-1]), _tensor(layer.alpha).flatten())]
        case layers.Activation():
            return _activation(layer)
        case _ if len(getattr(getattr(layer, "kernel", None), "shape", ())) == 2:  # Dense, and our heads.
            bias = getattr(layer, "bias", None)
            linear = nn.Linear(*layer.kernel.shape, bias=bias is not None)
            return [_holding(linear, _tensor(layer.kernel).T, bias), *_activation(layer)]
    raise ValueError(f"There is no PyTorch twin for the layer {layer.name!r} ({type(layer).__name__}).")


def _convolution(layer: layers.Conv2D) -> list[nn.Module]:
    missing = [0, 0]
    if layer.padding == "same":
        sizes = zip(layer.input.shape[1:3], layer.kernel_size, layer.strides, strict=True)
        missing = [max(kernel - (size % stride or stride), 0) for size, kernel, stride in sizes]
    kernel = _tensor(layer.kernel).permute(3, 2, 0, 1)
    padding = [count // 2 for count in missing]
    module = nn.Conv2d(
        kernel.shape[1], layer.filters, layer.kernel_size, layer.strides, padding, bias=layer.use_bias
    )
    # TensorFlow puts an odd pixel of padding at the end.
    odd = [nn.ZeroPad2d((0, missing[1] % 2, 0, missing[0] % 2))] if any(n % 2 for n in missing) else []
    return [*odd, _holding(module, kernel, layer.bias)]


def _activation(layer: keras.Layer) -> list[nn.Module]:
    name = getattr(layer, "activation", keras.activations.linear).__name__
    if name not in ("linear", "relu"):
        raise ValueError(f"There is no PyTorch twin for the activation {name!r} of {layer.name!r}.")
    return [nn.ReLU(inplace=True)] if name == "relu" else []


def _holding(module: nn.Module, weight: torch.Tensor, bias: keras.Variable | None = None) -> nn.Module:
    module.load_state_dict({"weight": weight} | ({} if bias is None else {"bias": _tensor(bias)}))
    return module


def _tensor(values) -> torch.Tensor:
    return torch.tensor(np.asarray(values.numpy() if hasattr(values, "numpy") else values, np.float32))
