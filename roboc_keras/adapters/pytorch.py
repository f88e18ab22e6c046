"""A PyTorch module as a runtime. Importing this imports PyTorch."""

import contextlib
import itertools
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import keras
import numpy as np
import tensorflow as tf
import torch

from roboc_keras.adapters import layouts
from roboc_keras.adapters.layouts import Layout, Shape
from roboc_keras.adapters.runtime import Backward, Runtime, scores_among, with_prediction_of


class TorchModule(Runtime):
    """Runs `module` where its weights are, in their dtype. Between calls it is as its owner left it."""

    kind = "PyTorch module"

    def __init__(self, module: torch.nn.Module) -> None:
        super().__init__()
        self._module = module
        self._channels_last = self._beneath = False
        if self._placement()[0].type == "cuda":
            _share_gpus()

    def layouts(self, image_shape: Shape) -> list[Layout]:
        if isinstance(self._module, keras.Layer):
            return super().layouts(image_shape)
        if layouts.looks_channels_first(image_shape):
            raise ValueError(
                f"The images have shape {image_shape}, which looks like channels first. Give them as "
                "(N, height, width, channels), as with `images.permute(0, 2, 3, 1)`. The module gets "
                "channels first."
            )
        first = layouts.channels_first(image_shape)
        # Without a channel axis, the module may want one, or the axes as they are.
        others = [Layout(image_shape), Layout((1, *image_shape))] if len(image_shape) < 3 else []
        if len(image_shape) == 2 and image_shape[0] == image_shape[1]:  # A grey image, not a signal.
            return [*others[::-1], layouts.flattened(image_shape)]
        return [first, *others, first._replace(shape=layouts.flattened(image_shape).shape)]

    def prepare(self, inputs: np.ndarray) -> np.ndarray:
        self._channels_last = False
        scores = self.run(inputs)
        with self._borrowed(gradients=True):
            self.has_gradients = self._forward(self._tensor(inputs).requires_grad_())[1].requires_grad
        # Convolutions and pooling are faster with channels last in memory, but `view` can fail there.
        self._channels_last, fits = True, False
        with contextlib.suppress(RuntimeError):
            fits = np.allclose(self.run(inputs), scores, rtol=1e-3, atol=1e-4 * np.abs(scores).max())
        self._channels_last = fits
        return scores

    def look_beneath(self, inputs: np.ndarray) -> bool:
        with self._borrowed(gradients=False), _LastSquash() as last:
            scores = self._call(self._tensor(inputs))
        self._beneath = last.output is not None and torch.equal(last.output.flatten(), scores.flatten())
        return self._beneath

    def run(self, inputs: np.ndarray) -> np.ndarray:
        with self._borrowed(gradients=False):
            return self._forward(self._tensor(inputs))[0]

    def run_with_backward(self, inputs: np.ndarray) -> tuple[np.ndarray, Backward]:
        with self._borrowed(gradients=True):
            source = self._tensor(inputs).requires_grad_()
            scores, outputs = self._forward(source)

        def backward(upstream: np.ndarray) -> np.ndarray:
            with self._borrowed(gradients=True):  # Activation checkpointing runs the module again.
                weights = torch.tensor(upstream).to(outputs).reshape(outputs.shape)
                (gradient,) = torch.autograd.grad(
                    outputs, source, weights, retain_graph=True, materialize_grads=True
                )
            return _array(gradient)

        return scores, backward

    def weights(self) -> Iterable[np.ndarray]:
        return map(_array, self._tensors())

    def _forward(self, source: torch.Tensor) -> tuple[np.ndarray, torch.Tensor]:
        """The scores as an array, and the tensor through which to differentiate them."""
        # The module may change its input in place, which autograd forbids for `source` itself.
        inputs = source.clone() if source.requires_grad else source
        if not self._beneath:
            outputs = self._call(inputs)
            return _array(outputs), outputs
        with _LastSquash() as last:
            probabilities = self._call(inputs)
        return with_prediction_of(_array(probabilities), _array(last.input)), last.input

    def _call(self, inputs: torch.Tensor) -> torch.Tensor:
        options = {"training": False} if isinstance(self._module, keras.Layer) else {}
        return torch.as_tensor(scores_among(self._module(inputs, **options)))

    def _tensor(self, inputs: np.ndarray) -> torch.Tensor:
        device, dtype = self._placement()
        tensor = torch.tensor(inputs, dtype=dtype, device=device)
        if self._channels_last and tensor.ndim == 4:
            return tensor.to(memory_format=torch.channels_last)
        return tensor.contiguous()

    def _tensors(self) -> Iterator[torch.Tensor]:
        return itertools.chain(self._module.parameters(), self._module.buffers())

    def _placement(self) -> tuple[torch.device, torch.dtype]:
        first = next((tensor for tensor in self._tensors() if tensor.is_floating_point()), None)
        return (torch.device("cpu"), torch.float32) if first is None else (first.device, first.dtype)

    @contextlib.contextmanager
    def _borrowed(self, *, gradients: bool) -> Iterator[None]:
        """In this block the module is in inference mode, has frozen weights, and works on copied buffers."""
        root = self._module
        with contextlib.ExitStack() as undo:
            undo.enter_context(torch.inference_mode(False))
            undo.enter_context(torch.set_grad_enabled(gradients))
            modules = list(root.modules())
            modes = [(module, module.training) for module in modules if hasattr(module, "training")]
            if any(mode for _, mode in modes):
                for module, mode in modes:
                    undo.callback(setattr, module, "training", mode)
                with contextlib.suppress(NotImplementedError):  # `torch.export` has fixed the mode already.
                    root.eval()
                    undo.callback(root.train, modes[0][1])
            for parameter in root.parameters() if gradients else ():
                if parameter.requires_grad:
                    undo.callback(parameter.requires_grad_, True)
                    parameter.requires_grad_(False)
            for module in modules:
                for name, buffer in list(module.named_buffers(recurse=False)):
                    undo.callback(setattr, module, name, buffer)
                    setattr(module, name, buffer.detach().clone())
            yield


class _LastSquash(torch.overrides.TorchFunctionMode):
    """Keeps the input and output of the last softmax or sigmoid in its block."""

    input: Any = None
    output: Any = None

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: tuple = (), kwargs: dict | None = None
    ) -> Any:
        result = func(*args, **(kwargs or {}))
        if args and getattr(func, "__name__", "") in ("softmax", "sigmoid"):
            self.input, self.output = args[0], result
        return result


def _array(tensor: torch.Tensor) -> np.ndarray:
    tensor = tensor.detach().cpu()
    return (tensor.float() if tensor.dtype == torch.bfloat16 else tensor).numpy()


def _share_gpus() -> None:
    """Left alone, TensorFlow reserves all of a GPU's memory. Once it has started, that cannot be changed."""
    with contextlib.suppress(RuntimeError, ValueError):
        for gpu in tf.config.list_physical_devices("GPU"):
            tf.config.experimental.set_memory_growth(gpu, True)
