"""A PyTorch copy of a Keras network with branches and BatchNorm, as usually written or tuned for attacks."""

import keras
import torch
from keras import layers
from torch import nn
from torch.nn.utils.fusion import fuse_conv_bn_eval

from benchmarks.peers import _Apply, _tensor, _translate
from roboc_keras import graph


class TorchGraph(nn.Module):
    """NCHW images to logits, in inference mode.

    `tuned` means channels-last, no weight gradients, BatchNorm folded, and each PReLU an in-place leaky ReLU
    with its slope frozen, moved after max-pooling.
    """

    def __init__(self, model: keras.Model, *, tuned: bool) -> None:
        super().__init__()
        calls = graph.calls(model)
        self.inputs = [call.inputs for call in calls]
        self.stages = nn.ModuleList(nn.ModuleList(_modules(call.layer, tuned)) for call in calls).eval()
        self.memory_format = torch.channels_last if tuned else torch.contiguous_format
        if tuned:
            self._tune([call.layer for call in calls])

    def _tune(self, originals: list[keras.Layer]) -> None:
        for index, layer in enumerate(originals):
            source = self.inputs[index][0] - 1
            if isinstance(layer, layers.BatchNormalization):
                self.stages[source][-1] = fuse_conv_bn_eval(self.stages[source][-1], self.stages[index][0])
                self.stages[index][0] = nn.Identity()
            if isinstance(layer, layers.MaxPooling2D) and isinstance(originals[source], layers.PReLU):
                self.stages[source], self.stages[index] = self.stages[index], self.stages[source]
        self.to(memory_format=self.memory_format).requires_grad_(False)

    def forward(self, images: torch.Tensor) -> torch.Tensor:
        values = {0: images.contiguous(memory_format=self.memory_format)}
        for index, (stage, inputs) in enumerate(zip(self.stages, self.inputs, strict=True)):
            x = values[inputs[0]] + values[inputs[1]] if len(inputs) == 2 else values[inputs[0]]
            for module in stage:
                x = module(x)
            needed = {number for later in self.inputs[index + 1 :] for number in later}
            values = {number: value for number, value in values.items() if number in needed} | {index + 1: x}
        return x


def _modules(layer: keras.Layer, tuned: bool) -> list[nn.Module]:
    match layer:
        case layers.Add():
            return []
        case layers.GlobalAveragePooling2D():
            return [nn.AdaptiveAvgPool2d(1), nn.Flatten()]
        case layers.PReLU():
            slope = layer.alpha.numpy().item()
            return [nn.LeakyReLU(slope, inplace=True) if tuned else nn.PReLU(init=slope)]
        case layers.Normalization():
            mean, variance = (_tensor(value).reshape(-1, 1, 1) for value in (layer.mean, layer.variance))
            return [_Apply(lambda x: (x - mean.to(x.dtype)) * variance.rsqrt().to(x.dtype))]
        case layers.BatchNormalization():
            module = nn.BatchNorm2d(layer.gamma.shape[0], layer.epsilon)
            names = ("weight", "bias", "running_mean", "running_var")
            module.load_state_dict(dict(zip(names, map(_tensor, layer.weights), strict=True)), strict=False)
            return [module]
    return _translate(layer)
