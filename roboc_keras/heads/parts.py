"""A classifier as two parts: the encoder, and the head that turns its features into logits."""

import dataclasses
from collections.abc import Callable
from typing import Any

import keras
from keras import layers

from roboc_keras import provenance
from roboc_keras.internals.keras import all_layers, attached_logits
from roboc_keras.layers import CenterDense, NamedDense, Tensor, recorded_calls
from roboc_keras.network import endings, graph


def head(classifier: keras.Model) -> keras.Layer:
    """The layer that makes the logits: a `CenterDense`, a `Dense`, or a 1×1 convolution in that role.

    It may sit in a nested model, and before a softmax. A subclassed model must hold one of our heads.
    """
    return _required_cut(classifier).head


def encoder(classifier: keras.Model) -> keras.Model:
    """The model from images to the `(batch, width)` features that enter the head. It shares the weights."""
    model = _required_cut(classifier).encoder()
    if any(map(graph.is_misread, all_layers(classifier))):
        graph.keep_whole(model)
    return model


def class_names(classifier: keras.Model) -> tuple[str, ...] | None:
    """The names in the model's provenance, or else those that its head carries, in label order; or None."""
    found, record = cut(classifier), provenance.of(classifier)
    if record and record.class_names:
        return record.class_names
    return getattr(found.head, "class_names", None) if found else None


@dataclasses.dataclass(frozen=True)
class Cut:
    """A head, and how to build the model beneath it, which costs far more than finding the head."""

    head: keras.Layer
    encoder: Callable[[], keras.Model]


def cut(model: keras.Layer) -> Cut | None:
    """Where `model` divides into encoder and head, or None if it ends in no head."""
    if not isinstance(model, keras.Layer):
        raise ValueError(f"Expected a Keras model, but got a {type(model).__name__}.")
    if graph.has_graph(model):
        return _cut_graph(model)
    ours = [layer for layer in all_layers(model) if isinstance(layer, CenterDense | NamedDense)]
    if len(ours) == 1:
        return Cut(ours[0], lambda: TappedEncoder(model))
    return None


def pooled(features: Tensor) -> Tensor:
    """`(batch, width)` from a feature map. Averaging commutes with a linear head, so it may come first."""
    if len(features.shape) == 2:
        return features
    pool = getattr(layers, f"GlobalAveragePooling{len(features.shape) - 2}D")
    name = f"{graph.call_behind(features).layer.name}_pooled"
    return pool(graph.data_format(features), name=name)(features)


@keras.saving.register_keras_serializable("roboc_keras")
class TappedEncoder(keras.Model):
    """The encoder of a model that has no graph to cut: it runs the model and keeps what entered the head."""

    def __init__(self, classifier: keras.Layer, **kwargs: Any) -> None:
        if not isinstance(head(classifier), CenterDense):
            raise ValueError(
                f"The features of {classifier.name!r} are out of reach. End it in an OrthogonalDense, "
                "or make it Functional, or Sequential with an Input."
            )
        super().__init__(**kwargs)
        self.classifier = classifier
        self.built = classifier.built

    def call(self, images: Tensor, training: bool | None = None) -> Tensor:
        with recorded_calls() as calls:
            outputs = self.classifier(images, training=training)
        for features, logits in calls:
            if logits is attached_logits(outputs):
                return features
        raise ValueError(
            f"The `call` of {self.classifier.name!r} must return the output of its head unchanged, "
            "and must not be wrapped in a tf.function of its own."
        )

    def get_config(self) -> dict[str, Any]:
        return {"name": self.name, "classifier": keras.saving.serialize_keras_object(self.classifier)}

    @classmethod
    def from_config(cls, config: dict[str, Any]) -> TappedEncoder:
        return cls(keras.saving.deserialize_keras_object(config["classifier"]), name=config["name"])


def _required_cut(classifier: keras.Model) -> Cut:
    found = cut(classifier)
    if found is None:
        raise ValueError(
            f"Found no head in {classifier.name!r}. End the model in one OrthogonalDense, or in a Dense "
            "layer if it is Functional, or Sequential with an Input; only a softmax may follow."
        )
    return found


def _cut_graph(model: keras.Model) -> Cut | None:
    if len(model.outputs) != 1 or any(size != 1 for size in model.outputs[0].shape[1:-1]):
        return None
    call = endings.scoring_call(model)
    layer, inner = call.layer, None
    if not _is_head(layer, model.outputs[0].shape[-1]):
        holds_layers = isinstance(layer, keras.Layer) and len(all_layers(layer)) > 1
        if not holds_layers or not (inner := cut(layer)):
            return None

    def build_encoder() -> keras.Model:
        if inner:
            args, kwargs = call.arguments(*call.symbolic_inputs)
            features = inner.encoder()(*args, **kwargs)
        else:
            features = pooled(call.symbolic_inputs[0])
        inputs = model.inputs[0] if len(model.inputs) == 1 else model.inputs
        return keras.Model(inputs, features, name=f"{model.name}_encoder")

    return Cut(inner.head if inner else layer, build_encoder)


def _is_head(layer: keras.Operation, classes: int) -> bool:
    if isinstance(layer, CenterDense):
        return layer.units == classes
    pointwise = isinstance(layer, layers.Conv2D) and (
        (*layer.kernel_size, *layer.strides, layer.groups) == (1,) * 5
        and layer.data_format == "channels_last"
    )
    return (
        (pointwise or isinstance(layer, layers.Dense))
        and endings.is_linear_or_squashed(layer)
        and layer.kernel.shape[-1] == classes
    )
