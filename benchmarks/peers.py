"""PyTorch copies of Keras networks, so that peers are timed at their best on the same weights."""

from collections.abc import Callable
from typing import Any

import keras
import numpy as np
import torch
from keras import layers
from torch import nn
from torch.nn.utils.fusion import fuse_conv_bn_eval, fuse_linear_bn_eval

from roboc_keras.network import graph


def torch_twin(model: keras.Model) -> nn.Module:
    """The copy for attacks: frozen, channels-last, with BatchNorm folded and activations fused or moved."""
    twin = TorchCopy(model)
    for modules, inputs in zip(twin.stages, twin.inputs, strict=True):
        before = twin.stages[inputs[0] - 1] if len(inputs) == 1 and inputs[0] else []
        match [*list(before)[-1:], *modules]:
            case [*_, nn.PReLU() as prelu] if modules and prelu.weight.numel() == 1 and prelu.weight >= 0:
                modules[0] = nn.LeakyReLU(prelu.weight.item(), inplace=True)
            case [nn.Conv2d() as convolution, nn.BatchNorm2d() as norm]:
                before[-1], modules[0] = fuse_conv_bn_eval(convolution, norm), nn.Identity()
            case [nn.Linear() as linear, nn.BatchNorm1d() as norm]:
                before[-1], modules[0] = fuse_linear_bn_eval(linear, norm), nn.Identity()
            case [nn.ZeroPad2d(padding=(left, right, top, bottom)), nn.Conv2d(padding=(0, 0)) as convolution]:
                if len(modules) == 1 and (left, top) == (right, bottom):
                    before[-1], convolution.padding = nn.Identity(), (top, left)
            # A rising activation commutes with max pooling, after which it has a quarter of the work.
            case [nn.ReLU() | nn.LeakyReLU() as activation, nn.MaxPool2d() as pooling]:
                before[-1], modules[0] = pooling, activation
    return twin.channels_last().requires_grad_(False)


class TorchCopy(nn.Module):
    """A Keras network as it is usually written in PyTorch: NCHW images to logits, in inference mode."""

    def __init__(self, model: keras.Model) -> None:
        super().__init__()
        calls = graph.calls(model)
        self.inputs = [call.inputs for call in calls]
        self.stages = nn.ModuleList(nn.ModuleList(_translate(call.layer)) for call in calls)
        self.last_reader = {number: index for index, inputs in enumerate(self.inputs) for number in inputs}
        self.memory_format = torch.contiguous_format
        self.eval()

    def channels_last(self) -> TorchCopy:
        self.memory_format = torch.channels_last
        return self.to(memory_format=self.memory_format)

    def copy_into(self, model: keras.Model) -> None:
        """Give `model`, of which this is a copy, the present weights."""
        order = {4: (2, 3, 1, 0), 2: (1, 0), 1: (0,)}
        tensors = [tensor for tensor in self.state_dict().values() if tensor.ndim]
        model.set_weights([tensor.permute(order[tensor.ndim]).numpy() for tensor in tensors])

    def forward(self, images: torch.Tensor) -> torch.Tensor:
        values = {0: images.contiguous(memory_format=self.memory_format)}
        for index, (stage, inputs) in enumerate(zip(self.stages, self.inputs, strict=True)):
            x, *added = (values.pop(n) if self.last_reader[n] == index else values[n] for n in inputs)
            for other in added:
                x = x + other
            for module in stage:
                x = module(x)
            values[index + 1] = x
        return x


def torch_pgd(
    network: nn.Module,
    images: torch.Tensor,
    labels: torch.Tensor,
    start: torch.Tensor,
    epsilon: float,
    steps: int,
    *,
    tuned: bool = True,
) -> torch.Tensor:
    """Linf PGD with steps of ε/4. Untuned, it takes weight gradients too, as `loss.backward()` does."""
    lower, upper, candidate = (images - epsilon).clamp(min=0), (images + epsilon).clamp(max=1), start
    dtype = next(network.parameters()).dtype
    for _ in range(steps):
        candidate = candidate.detach().requires_grad_()
        loss = nn.functional.cross_entropy(network(candidate.to(dtype)).float(), labels, reduction="sum")
        loss.backward(inputs=[candidate] if tuned else None)
        candidate = (candidate.detach() + epsilon / 4 * candidate.grad.sign()).clamp(lower, upper)
    return candidate


def to_torch(images: np.ndarray) -> torch.Tensor:
    """NHWC as NCHW."""
    return _tensor(images).permute(0, 3, 1, 2).contiguous()


def from_torch(images: torch.Tensor) -> np.ndarray:
    """NCHW as NHWC."""
    return images.detach().permute(0, 2, 3, 1).numpy()


class _Apply(nn.Module):
    def __init__(self, function: Callable[[torch.Tensor], torch.Tensor]) -> None:
        super().__init__()
        self.forward = function


def _translate(layer: keras.Layer) -> list[nn.Module]:
    match layer:
        case layers.Add() | layers.Identity():
            return []
        case layers.GlobalAveragePooling2D():
            return [nn.AdaptiveAvgPool2d(1), nn.Flatten()]
        case layers.Normalization():
            mean, variance = (_tensor(value).reshape(-1, 1, 1) for value in (layer.mean, layer.variance))
            return [_Apply(lambda x: (x - mean.to(x.dtype)) * variance.rsqrt().to(x.dtype))]
        case layers.BatchNormalization():
            kind = nn.BatchNorm2d if len(layer.input.shape) == 4 else nn.BatchNorm1d
            norm = kind(layer.gamma.shape[0], layer.epsilon)
            names = ("weight", "bias", "running_mean", "running_var")
            norm.load_state_dict(dict(zip(names, map(_tensor, layer.weights), strict=True)), strict=False)
            return [norm]
        case layers.Dropout():
            return [nn.Dropout(layer.rate)]
        case layers.Rescaling():
            scale, offset = (_tensor(value).reshape(-1, 1, 1) for value in (layer.scale, layer.offset))
            return [_Apply(lambda x: torch.addcmul(offset, x, scale))]
        case layers.Conv2D() if layer.dilation_rate == (1, 1) and layer.groups == 1:
            return [*_convolution(layer), *_activation(layer)]
        case layers.MaxPooling2D() if layer.padding == "valid":
            return [nn.MaxPool2d(layer.pool_size, layer.strides)]
        case layers.ZeroPadding2D():
            return [nn.ZeroPad2d((*layer.padding[1], *layer.padding[0]))]
        case layers.Flatten():
            return [_Apply(lambda x: x.permute(0, 2, 3, 1).flatten(1))]
        case layers.ReLU() if not layer.threshold and not layer.negative_slope:
            return [nn.ReLU(inplace=True) if layer.max_value is None else nn.Hardtanh(0, layer.max_value)]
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
    known = {"linear": [], "relu": [nn.ReLU(inplace=True)], "silu": [nn.SiLU(inplace=True)]}
    if name not in known:
        raise ValueError(f"There is no PyTorch twin for the activation {name!r} of {layer.name!r}.")
    return known[name]


def _holding(module: nn.Module, weight: torch.Tensor, bias: keras.Variable | None = None) -> nn.Module:
    module.load_state_dict({"weight": weight} | ({} if bias is None else {"bias": _tensor(bias)}))
    return module


def _tensor(values: Any) -> torch.Tensor:
    return torch.tensor(np.asarray(values.numpy() if hasattr(values, "numpy") else values, np.float32))
