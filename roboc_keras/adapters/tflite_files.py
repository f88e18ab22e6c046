"""A `.tflite` file as a runtime, run by LiteRT."""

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

_PACKAGE = "ai-edge-litert"


class TFLiteFile(Runtime):
    """Runs at the batch size that the file stores, usually 1, as it would on a device."""

    kind = "TFLite model"

    def __init__(self, path: Path) -> None:
        super().__init__()
        self._content = path.read_bytes()
        self._allocated: tuple[int, ...] | None = None
        self._start(self._content)
        if len(inputs := self._interpreter.get_input_details()) != 1:
            raise ValueError(f"A classifier takes images alone, but the model has {len(inputs)} inputs.")
        self._input = inputs[0]
        self._batch_size = int(self._input["shape"][0])
        self.input_shape = tuple(
            None if size < 0 else int(size) for size in self._input["shape_signature"][1:]
        )
        self.takes_bytes = self._input["dtype"] == np.uint8 and not self._input["quantization"][0]
        # A signature has the names that the model's author gave to the outputs.
        outputs = {output["name"]: output for output in self._interpreter.get_output_details()}
        if len(self._interpreter.get_signature_list()) == 1:
            outputs = self._interpreter.get_signature_runner().get_output_details()
        examples = {name: np.zeros(output["shape"]) for name, output in outputs.items()}
        scores = scores_among(examples)
        self._output = next(outputs[name] for name in outputs if examples[name] is scores)
        self._logits: dict[str, Any] | None = None

    def run(self, inputs: np.ndarray) -> np.ndarray:
        if self._allocated != (shape := (self._batch_size, *inputs.shape[1:])):
            self._allocated = None
            self._interpreter.resize_tensor_input(self._input["index"], shape, strict=True)
            self._interpreter.allocate_tensors()
            self._allocated = shape
        scale, zero = self._input["quantization"]
        inputs = as_dtype(inputs / np.float32(scale) + zero if scale else inputs, self._input["dtype"])
        return in_fixed_batches(self._invoke, inputs, self._batch_size)

    def look_beneath(self, inputs: np.ndarray) -> bool:
        """Make the input of the last softmax or sigmoid a second output, in a copy of the model."""
        import flatbuffers

        schema = optional_import("ai_edge_litert.schema_py_generated", _PACKAGE)
        model, kinds = schema.ModelT.InitFromPackedBuf(self._content), schema.BuiltinOperator
        graph, tensor = model.subgraphs[0], self._output["index"]
        for operator in reversed(graph.operators):
            if tensor not in operator.outputs:
                continue
            code, tensor = model.operatorCodes[operator.opcodeIndex], int(operator.inputs[0])
            kind = max(code.builtinCode, code.deprecatedBuiltinCode)
            if kind in (kinds.SOFTMAX, kinds.LOGISTIC):
                graph.outputs, model.signatureDefs = [*map(int, graph.outputs), tensor], None
                builder = flatbuffers.Builder()
                builder.Finish(model.Pack(builder), file_identifier=b"TFL3")
                self._start(bytes(builder.Output()))
                self._logits = self._interpreter.get_output_details()[-1]
                return True
            if kind not in (kinds.QUANTIZE, kinds.DEQUANTIZE, kinds.RESHAPE, kinds.SQUEEZE):
                break
        return False

    def weights(self) -> Iterable[bytes]:
        return [self._content]

    def _start(self, content: bytes) -> None:
        litert = optional_import("ai_edge_litert.interpreter", _PACKAGE)
        self._interpreter = litert.Interpreter(model_content=content, num_threads=usable_cores())
        self._allocated = None

    def _invoke(self, batch: np.ndarray) -> np.ndarray:
        self._interpreter.set_tensor(self._input["index"], batch)
        self._interpreter.invoke()
        scores = self._read(self._output)
        return scores if self._logits is None else with_prediction_of(scores, self._read(self._logits))

    def _read(self, output: dict[str, Any]) -> np.ndarray:
        values, (scale, zero) = self._interpreter.get_tensor(output["index"]), output["quantization"]
        return (values.astype(np.float32) - zero) * np.float32(scale) if scale else values
