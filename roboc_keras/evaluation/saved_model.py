"""A SavedModel as a classifier. It is a program, so its operations are read before any of them runs."""

import dataclasses
import re
import shutil
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import keras
import tensorflow as tf
from google.protobuf.message import DecodeError

from roboc_keras import provenance
from roboc_keras.internals.tensorflow import SavedModel, operation_definition

# TensorFlow marks operations with side effects as stateful. These few touch nothing but the model's memory.
_HARMLESS_STATEFUL = re.compile(
    r"(Read|Assign|AssignAdd|AssignSub)VariableOp|VarHandleOp|VarIsInitializedOp|VariableShape"
    r"|ResourceGather(Nd)?|StatefulPartitionedCall|If|Case|While|Assert|CheckNumerics(V2)?"
    r"|Random[A-Z]\w*(?<!Queue)(?<!QueueV2)|TruncatedNormal|Multinomial|RngReadAndSkip"
)
# These reach files, Python, the network or foreign code, although some of them are not marked.
_HARMFUL = re.compile(
    r"^_|^Copy|PyFunc|File|Vocab|Debug|Immutable|Dataset|Reader|Restore|Save|Abort|Xla|TPU|Proto|Rpc"
)


class SavedClassifier(keras.Model):
    """The `serving_default` signature of the SavedModel in `folder`, as a differentiable Keras model."""

    def __init__(self, folder: Path) -> None:
        super().__init__(dtype="float32")
        _require_harmless(folder)
        try:
            loaded = _load(folder)
        except Exception as error:  # TensorFlow lets through whatever a damaged file causes.
            raise ValueError(f"Cannot load the SavedModel {folder}: {str(error)[:200]}") from error
        signature = loaded.signatures.get("serving_default")
        if signature is None:
            raise ValueError(f"The SavedModel {folder} has no serving_default signature.")
        name, spec = _input(signature, folder)
        output = _output(signature, folder)
        # Inside a closure, the loaded variables live on without Keras trying to track them.
        self._loaded = lambda: loaded
        self._serve = lambda images: signature(**{name: tf.cast(images, spec.dtype)})[output]
        self.input_shape = tuple(spec.shape)
        self.built = True
        if record := _record(loaded):
            provenance.attach(self, record)

    def call(self, images: tf.Tensor) -> tf.Tensor:
        return tf.cast(self._serve(images), tf.float32)


def _load(folder: Path) -> Any:
    """TensorFlow reads the variables' path as a glob pattern, so a folder like `run[1]` is copied first."""
    if not set(folder.as_posix()) & set("*?[\\"):
        return tf.saved_model.load(str(folder))
    with tempfile.TemporaryDirectory() as plain:
        shutil.copy(folder / "saved_model.pb", plain)
        shutil.copytree(folder / "variables", Path(plain, "variables"), copy_function=shutil.copyfile)
        return tf.saved_model.load(plain)


def _record(loaded: Any) -> provenance.Provenance | None:
    """What our own exports hold besides the network. The oldest hold only class names."""
    text, names = (getattr(loaded, name, None) for name in ("provenance", "class_names"))
    record = provenance.Provenance.from_json(text.numpy()) if isinstance(text, tf.Variable) else None
    if isinstance(names, tf.Variable) and names.dtype == tf.string:
        decoded = tuple(name.decode() for name in names.numpy())
        return dataclasses.replace(record or provenance.Provenance(), class_names=decoded)
    return record


def _input(signature: Any, folder: Path) -> tuple[str, tf.TensorSpec]:
    inputs = signature.structured_input_signature[1]
    if len(inputs) == 1:
        ((name, spec),) = inputs.items()
        if spec.dtype.is_floating and spec.shape.rank in (2, 3, 4) and spec.shape[0] is None:
            return name, spec
    raise ValueError(
        f"The SavedModel {folder} must take float images (any batch size, height, width, channels), "
        f"but takes {list(inputs.values())}."
    )


def _output(signature: Any, folder: Path) -> str:
    names = [name for name, spec in signature.structured_outputs.items() if spec.dtype.is_floating]
    if "logits" in names:
        return "logits"
    if len(names) != 1:
        raise ValueError(f"The SavedModel {folder} must return `logits` or one float output, not {names}.")
    return names[0]


def _require_harmless(folder: Path) -> None:
    try:
        graphs = SavedModel.FromString((folder / "saved_model.pb").read_bytes()).meta_graphs
    except DecodeError as error:
        raise ValueError(f"{folder / 'saved_model.pb'} is damaged.") from error
    if len(graphs) != 1 or not graphs[0].HasField("object_graph_def"):
        raise ValueError(f"{folder} was not saved by TensorFlow 2. Export the model again with Keras.")
    if refused := sorted(filter(_is_harmful, set(_operations(graphs[0])))):
        raise ValueError(
            f"The SavedModel {folder} was not loaded: it holds operations that could reach beyond the "
            f"model ({', '.join(refused)}). If you trust it, load it yourself and call roboc_keras.evaluate."
        )


def _operations(graph: Any) -> Iterator[str]:
    """The operations of every function that can come to run.

    Each SavedModel has two functions that write and read its checkpoint. Only the top-level graph, which
    TensorFlow 2 never runs, may name them.
    """
    library = graph.graph_def.library
    bodies = {index: function.SerializeToString() for index, function in enumerate(library.function)}
    callers = [graph.object_graph_def, *library.gradient, *library.registered_gradients]
    elsewhere = b"".join(caller.SerializeToString() for caller in callers)
    defined = {function.signature.name for function in library.function}
    for index, function in enumerate(library.function):
        name = function.signature.name
        if name.startswith("__inference__traced_"):
            others = [elsewhere, *(body for other, body in bodies.items() if other != index)]
            if not any(name.encode() in body for body in others):
                continue
        for node in function.node_def:
            if node.op not in defined or operation_definition(node.op) is not None:
                yield node.op


def _is_harmful(operation: str) -> bool:
    definition = operation_definition(operation)
    if definition is None or _HARMFUL.search(operation):
        return True
    return definition.is_stateful and not _HARMLESS_STATEFUL.fullmatch(operation)
