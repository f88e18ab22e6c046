"""The private names of Keras that we use."""

from collections.abc import Callable
from typing import Any

import keras
from keras.src.models.functional import Functional as Functional


def all_layers(layer: keras.Layer) -> list[keras.Layer]:
    """`layer` and the layers inside it at any depth, each once."""
    return layer._flatten_layers()


def functional_of(model: keras.Model) -> Any:
    """The `Functional` that holds the graph of `model`. None while a Sequential model's input is unknown."""
    return model._functional if isinstance(model, keras.Sequential) else model


def nodes_in_order(model: Functional) -> list[Any]:
    """Keras's records of the calls that `model` makes, in running order."""
    by_depth = sorted(model._nodes_by_depth.items(), key=lambda item: -item[0])
    return [node for _, level in by_depth for node in level if not node.is_input]


def node_of(tensor: Any) -> Any:
    """Keras's record of the call that made a symbolic tensor. None for any other tensor."""
    history = getattr(tensor, "_keras_history", None)
    return history and history.operation._inbound_nodes[history.node_index]


def has_mask(tensor: Any) -> bool:
    return getattr(tensor, "_keras_mask", None) is not None


def attached_logits(tensor: Any) -> Any:
    """The logits that Keras attaches to the output of a softmax or sigmoid, or else `tensor` itself."""
    return getattr(tensor, "_keras_logits", tensor)


def operation_name(operation: Any) -> str | None:
    """The name of the class behind a `keras.ops` function, such as "Add". None for anything else."""
    kind = type(operation)
    return kind.__name__ if kind.__module__.startswith("keras.src.ops.") else None


def variable_index(optimizer: keras.Optimizer, variable: Any) -> int:
    """The position of `variable` among those that `optimizer` was built for."""
    return optimizer._get_variable_index(variable)


def adam_moments(optimizer: keras.optimizers.Adam, variable: Any) -> tuple[keras.Variable, keras.Variable]:
    """The moving averages of the gradient of `variable`, and of its square."""
    index = variable_index(optimizer, variable)
    return optimizer._momentums[index], optimizer._velocities[index]


def clip_gradients(optimizer: keras.Optimizer, gradients: list[Any]) -> list[Any]:
    """`gradients` after the optimizer's `clipnorm`, `global_clipnorm` or `clipvalue`."""
    return optimizer._clip_gradients(gradients)


class ModelWithHooks(keras.Model):
    """Three places in `fit` and `evaluate` where Keras offers no public hook."""

    def wrap_step(self, step: Callable[[Any], Any]) -> Callable[[Any], Any]:
        """What runs in place of `step`, just outside the part that XLA compiles."""
        return step

    def epoch_logs(self, last_logs: dict[str, Any]) -> dict[str, Any]:
        """The figures of a whole epoch, given those of its last step."""
        raise NotImplementedError

    def batch_to_build_on(self, dataset: Any) -> Any:
        """A batch of `dataset`, or its specification, to build the metrics on under a strategy."""
        raise NotImplementedError

    def _autoconvert_optionals(self, step: Callable[[Any], Any]) -> Callable[[Any], Any]:
        return super()._autoconvert_optionals(self.wrap_step(step))

    def _get_metrics_result_or_logs(self, logs: dict[str, Any]) -> dict[str, Any]:
        return self.epoch_logs(logs)

    def _maybe_symbolic_build(self, iterator: Any = None, data_batch: Any = None) -> None:
        if iterator is not None and self._distribute_strategy is not None:
            data_batch = self.batch_to_build_on(iterator.data_adapter.get_tf_dataset())
        super()._maybe_symbolic_build(data_batch=data_batch)
