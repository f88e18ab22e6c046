"""What a classifier knows of its own training. It is saved with the model, so it depends on no path."""

import dataclasses
import json
import math
import weakref
from typing import Any, Self

import keras

from roboc_keras import balls
from roboc_keras.internals.keras import Functional as KerasFunctional

FORMAT_VERSION = 1

# Not an attribute of the model, because Keras would wrap the record's containers and walk them when saving.
_RECORDS: weakref.WeakKeyDictionary[keras.Model, Provenance] = weakref.WeakKeyDictionary()


@dataclasses.dataclass(frozen=True, kw_only=True)
class Provenance:
    """None stands for what is not known."""

    norm: str | None = None
    epsilon: float | None = None
    """With `norm`, the threat that the model was trained against, for pixels in [0, 1]."""
    input_range: tuple[float, float] = (0.0, 1.0)
    """Black and white, as the whole model takes them. A conversion inside the model does not count."""
    class_names: tuple[str, ...] | None = None
    temperature: float = 1.0
    """Calibrated probabilities are `softmax(logits / temperature)`."""
    sketch: Any = None
    """`Dataset.sketch` of the data that trained and selected the model."""

    def __post_init__(self) -> None:
        if (self.norm is None) != (self.epsilon is None):
            raise ValueError("A threat needs both a `norm` and an `epsilon`. Give both, or neither.")
        low, high = map(float, self.input_range)
        if not -math.inf < low < high < math.inf:
            raise ValueError(f"`input_range` must be like (0, 255), but is {self.input_range!r}.")
        if not 0 < self.temperature < math.inf:
            raise ValueError(f"`temperature` must be a positive number, but is {self.temperature!r}.")
        ball = None if self.norm is None or self.epsilon is None else balls.named(self.norm, self.epsilon)
        # In the form that JSON gives back, so that a record equals its saved self.
        plain = {
            "norm": ball and ball.name,
            "epsilon": ball and ball.epsilon,
            "input_range": (low, high),
            "class_names": None if self.class_names is None else tuple(map(str, self.class_names)),
            "temperature": float(self.temperature),
            "sketch": json.loads(json.dumps(self.sketch)),
        }
        for name, value in plain.items():
            object.__setattr__(self, name, value)

    def to_json(self) -> str:
        return json.dumps({"format_version": FORMAT_VERSION, **dataclasses.asdict(self)})

    @classmethod
    def from_json(cls, text: str | bytes) -> Self:
        try:
            content = json.loads(text)
            if (version := content.pop("format_version")) <= FORMAT_VERSION:
                return cls(**content)
        except (AttributeError, KeyError, TypeError, ValueError) as error:
            raise ValueError(f"The model's record of its training is damaged ({error}).") from None
        raise ValueError(f"The model's record of its training has format {version}. Upgrade roboc_keras.")


def of(model: keras.Layer) -> Provenance | None:
    """The record of `model`, or of a model that it wraps without adding a weight, as in a final softmax."""
    if model in _RECORDS:
        return _RECORDS[model]
    for inner in getattr(model, "layers", ()):
        if isinstance(inner, keras.Model) and len(inner.weights) == len(model.weights):
            record = of(inner)
            if record and _output_shape(inner) == _output_shape(model):
                # What the wrapper does to its input is unknown, so it is taken for a classifier.
                return dataclasses.replace(record, input_range=(0.0, 1.0))
    return None


def attach(model: keras.Model, record: Provenance) -> None:
    """Give `model` this record in place of any other. Its layers and weights stay as they are.

    A Sequential or Functional model saves the record in its `.keras` file, which then loads after
    `import roboc_keras`. A subclassed model writes its own config, so its record reaches only an export.
    """
    if kind := _SAVING_KINDS.get(type(model)):
        object.__setattr__(model, "__class__", kind)
    _RECORDS[model] = record


def _output_shape(model: keras.Model) -> Any:
    return getattr(model, "output_shape", None)


class _SavesRecord:
    """Keras has no place for notes in a model's file, and writes the config anew at each save."""

    def get_config(self) -> dict[str, Any]:
        config = super().get_config()  # type: ignore[misc]
        return config | ({"provenance": _RECORDS[self].to_json()} if self in _RECORDS else {})

    @classmethod
    def from_config(cls, config: dict[str, Any], custom_objects: Any = None) -> keras.Model:
        config = dict(config)
        text = config.pop("provenance", None)
        model = super().from_config(config, custom_objects)  # type: ignore[misc]
        if text is not None:
            _RECORDS[model] = Provenance.from_json(text)
        return model


# They keep the names of their bases, under which Keras files the weights of a nested model.
@keras.saving.register_keras_serializable("roboc_keras")
class Sequential(_SavesRecord, keras.Sequential):
    """A Sequential model that saves its record."""


@keras.saving.register_keras_serializable("roboc_keras")
class Functional(_SavesRecord, KerasFunctional):
    """A Functional model that saves its record."""


_SAVING_KINDS: dict[type, type] = {keras.Sequential: Sequential, KerasFunctional: Functional}
