"""An `.onnx` file as a runtime, run by ONNX Runtime."""

from collections.abc import Iterable
from pathlib import Path
from typing import Any

import numpy as np

from roboc_keras.adapters.runtime import (
    Runtime,
    as_dtype,
    in_fixed_batches,
    optional_import,
    scores_among,
    usable_cores,
    with_prediction_of,
)

_PACKAGES = "onnx onnxruntime"
_PROVIDERS = ("CUDAExecutionProvider", "CPUExecutionProvider")
_DTYPES = {"float": "float32", "double": "float64", "float16": "float16", "uint8": "uint8"}
_PASSED_THROUGH = ("Cast", "DequantizeLinear", "Flatten", "Identity", "QuantizeLinear", "Reshape", "Squeeze")


class OnnxFile(Runtime):
    kind = "ONNX model"

    def __init__(self, path: Path) -> None:
        super().__init__()
        self._path, self._content = path, path.read_bytes()
        self._start(str(path))
        if len(inputs := self._session.get_inputs()) != 1:
            raise ValueError(f"A classifier takes images alone, but the model has {len(inputs)} inputs.")
        (self._input,) = inputs
        if (name := self._input.type.removeprefix("tensor(").removesuffix(")")) not in _DTYPES:
            raise ValueError(f"A classifier takes floats or uint8, but the model takes {self._input.type}.")
        self._dtype, self.takes_bytes = np.dtype(_DTYPES[name]), name == "uint8"
        sizes: list[Any] = [
            size if isinstance(size, int) and size > 0 else None for size in self._input.shape
        ]
        self._batch_size: int | None = sizes[0] if sizes else None
        self.input_shape = tuple(sizes[1:]) or None
        if b"DynamicQuantize" in self._content:  # It takes one scale for the batch, so images would interact.
            self._batch_size = self._batch_size or 1
        self._outputs = [output.name for output in self._session.get_outputs()]
        self._beneath = False

    def prepare(self, inputs: np.ndarray) -> np.ndarray:
        if len(self._outputs) > 1 and not self._beneath:
            batch = np.resize(as_dtype(inputs, self._dtype), (self._batch_size or 2, *inputs.shape[1:]))
            outputs = dict(
                zip(self._outputs, self._session.run(None, {self._input.name: batch}), strict=True)
            )
            scores = scores_among(outputs)
            self._outputs = [next(name for name in outputs if outputs[name] is scores)]
        return self.run(inputs)

    def run(self, inputs: np.ndarray) -> np.ndarray:
        inputs = as_dtype(inputs, self._dtype)
        return in_fixed_batches(self._invoke, inputs, self._batch_size or len(inputs))

    def look_beneath(self, inputs: np.ndarray) -> bool:
        """Make the input of the last softmax or sigmoid a second output, in a copy of the model."""
        onnx = optional_import("onnx", _PACKAGES)
        model, tensor = onnx.load(self._path), self._outputs[0]
        for node in reversed(model.graph.node):
            if tensor not in node.output:
                continue
            tensor = node.input[0]
            if node.op_type in ("Softmax", "Sigmoid"):
                model.graph.output.append(onnx.ValueInfoProto(name=tensor))
                self._start(model.SerializeToString())
                self._outputs, self._beneath = [self._outputs[0], tensor], True
            if node.op_type not in _PASSED_THROUGH:
                break
        return self._beneath

    def weights(self) -> Iterable[bytes]:
        return [self._content]

    def _start(self, source: str | bytes) -> None:
        runtime = optional_import("onnxruntime", _PACKAGES)
        options = runtime.SessionOptions()
        options.intra_op_num_threads, options.log_severity_level = usable_cores(), 4
        # Idle threads must not spin, since the attack needs the cores between two calls.
        options.add_session_config_entry("session.intra_op.allow_spinning", "0")
        providers = [name for name in _PROVIDERS if name in runtime.get_available_providers()]
        self._session = runtime.InferenceSession(source, options, providers)

    def _invoke(self, batch: np.ndarray) -> np.ndarray:
        outputs = self._session.run(self._outputs, {self._input.name: batch})
        return with_prediction_of(*outputs) if self._beneath else outputs[0]
