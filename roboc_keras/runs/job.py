"""All that a run works on, made from its settings: the data, the networks, the trainer and the validator."""

import math
from dataclasses import replace
from functools import cached_property
from typing import Any, Self

import keras
import numpy as np
import tensorflow as tf

from roboc_keras import adapters, calibration, data, forward, heads, inputs, provenance, recipes
from roboc_keras.forward.memory import training_batch_size
from roboc_keras.recipes import Settings, own_models
from roboc_keras.recipes.assembly import build_head
from roboc_keras.recipes.schedule import Schedule
from roboc_keras.runs.splits import TrainingSet
from roboc_keras.runs.validation import STEPS_TO_LEAVE_CHANCE, Validator, collapse, in_chunks, outputs
from roboc_keras.training import ShiftAndFlip
from roboc_keras.training.safe_moves import safe_moves

_EVIDENCE_IMAGES = 1000
_EVIDENCE_SIDE = 64
_EVIDENCE_VALUES = 2**26
_EVIDENCE_CLASSES = 50
_PROBED_IMAGES = 256
_FITTED_IMAGES = 2000


class Material:
    """The images and the user's model, if any, that `choices` or stored settings name."""

    def __init__(self, named: dict[str, Any]):
        self.model = own_models.load(named.get("model"), named.get("preprocess"))
        self.by_content = named.get("split_version", Settings.split_version) > 1
        self.dataset = self._load(named)
        self.description = self.dataset.describe()
        self.images = TrainingSet(self.dataset, named.get("train_examples"), by_class=self.by_content)

    def safe_moves(self, wanted: ShiftAndFlip) -> ShiftAndFlip:
        """The part of `wanted` that changes no class, judged on a sample. Large images are reduced first."""
        factor = max(min(self.dataset.image_shape[:2]) // _EVIDENCE_SIDE, 1)
        fitting = _EVIDENCE_VALUES * factor**2 // math.prod(self.dataset.image_shape)
        count = min(_EVIDENCE_IMAGES, self.images.largest_sample, fitting)
        sample = self.images.sample(count, min(_EVIDENCE_CLASSES, max(count // 20, 2)))
        reduced = in_chunks(lambda pixels, _: tf.nn.avg_pool2d(pixels, factor, factor, "VALID"), sample)
        safe = safe_moves(
            ShiftAndFlip(math.ceil(wanted.padding / factor), wanted.flip), reduced, sample.labels
        )
        return ShiftAndFlip(min(safe.padding * factor, wanted.padding), safe.flip)

    def _load(self, named: dict[str, Any]) -> data.Dataset:
        """The data, at the size and channels and with the class order of the user's model if there is one."""
        size, channels = named.get("image_size"), None
        shape: Any = getattr(self.model, "input_shape", ())
        if len(shape) == 4:
            size, channels = size or (shape[1:3] if all(shape[1:3]) else None), shape[3]
        past = provenance.of(self.model) if self.model else None
        dataset = data.load(
            named["dataset"],
            data_dir=named.get("data_dir"),
            image_size=size,
            channels=channels,
            max_value=named.get("max_value"),
            splits=("train", "validation"),
            trained_on=(past and past.sketch) or False,
            hold_back="content" if self.by_content else "name",
        )
        if self.model is not None and (names := heads.class_names(self.model) or (past and past.class_names)):
            try:
                return dataset.matched_to(names, len(names))
            except ValueError:
                if len(names) == dataset.classes:  # Otherwise this is another task, which gets a new head.
                    raise
        return dataset


class Job:
    def __init__(
        self, settings: Settings, material: Material, strategy: tf.distribute.Strategy, precision: str
    ):
        self.settings, self.material, self.precision = settings, material, precision
        self.images, self.strategy = material.images, strategy
        self.schedule = Schedule(settings, len(self.images))
        # Validated, saved and exported in place of the distributed model, whose variables need every worker.
        self.snapshot, self._projection = (
            (recipes.build_classifier(settings, material.dataset), None)
            if material.model is None
            else own_models.with_head(material.model, build_head(settings, material.dataset))
        )
        first = self.images[np.arange(1)]
        inputs.checked(first, self.images.labels.max()[None], self.snapshot, allow_uint8=True)
        with strategy.scope():  # Its variables must be made here, so a user's model is loaded again.
            classifier = recipes.build_classifier(settings, material.dataset)
            self.trainer = recipes.build_trainer(
                settings, classifier, self.schedule.total_steps, precision, self.images.class_counts.tolist()
            )
            self.trainer.optimizer.build(self.trainer.trainable_weights)
        self.trainer.prepare_warm_starts(self.images.shape)

    @classmethod
    def chosen(
        cls, choices: dict[str, Any], material: Material, strategy: tf.distribute.Strategy, precision: str
    ) -> Self:
        """The job of a new run, for which a recipe fills in what `choices` leave open."""
        facts = recipes.Facts(
            images=len(material.images),
            classes=material.dataset.classes,
            model_suits_bounds=material.model is not None and own_models.suits_bounds(material.model),
            safe_moves=material.safe_moves,
        )
        settings = recipes.resolve(choices, material.dataset.image_shape, facts)
        if "batch_size" not in choices:
            classifier = material.model or recipes.build_classifier(settings, material.dataset)
            fitting = training_batch_size(classifier, material.dataset.image_shape, settings.batch_size)
            settings = replace(settings, batch_size=fitting)
        return cls(settings, material, strategy, precision)

    @cached_property
    def validator(self) -> Validator:
        bounded = self.trainer.objective.needs_bounds
        # Beside an attack, this recipe owes some of its certificates, or most, to linear bounds.
        linear_bounds = bounded and self.settings.recipe == "certified" and self.settings.bound_weight < 1
        shape = self.material.dataset.image_shape
        batch_size = forward.batch_size(self.snapshot, shape, max(self.settings.batch_size, 2))
        return Validator(self.snapshot, self.images.validation, bounded, batch_size, linear_bounds)

    def check_own_model(self) -> None:
        """Check our fast form of a user's model against Keras, and stop if it takes another input range."""
        if (model := self.material.model) is None:
            return
        probe = self.images.sample(_PROBED_IMAGES)
        for classifier in (self.snapshot, self.trainer.classifier):
            forward.agrees(classifier, probe.images)
        if own_models.has_classes(model, self.material.dataset.classes):
            adapters.require_input_range(model, probe.images, probe.labels)

    def start_new_head(self) -> None:
        """If the user's model was given fixed centres, bring its features near them."""
        if self._projection:
            sample = self.images.sample(_FITTED_IMAGES)
            beneath = keras.Model(self.snapshot.inputs[0], self.snapshot.layers[-2].input)
            features = outputs(beneath, sample, self.validator.batch_size)
            own_models.fit_projection(self.snapshot, features, sample.labels, self._projection)
            self.trainer.classifier.set_weights(self.snapshot.get_weights())

    def record_provenance(self, temperature: float | None) -> None:
        """Let the snapshot carry what evaluation and serving need. Older runs noted no `temperature`."""
        split, dataset = self.images.validation, self.material.dataset
        if temperature is None:
            temperature = calibration.fit_temperature(self.validator.logits(split), split.labels)
        record = provenance.Provenance(
            norm=self.settings.norm,
            epsilon=self.settings.epsilon,
            class_names=dataset.class_names,
            temperature=temperature,
            sketch=dataset.sketch if self.material.by_content else None,
        )
        provenance.attach(self.snapshot, record)

    def ignored_classes(self, step: int) -> list[int]:
        """The classes that the snapshot gives to none of an even sample of its own training images."""
        sample = self.images.sample(max(1000, 10 * self.material.dataset.classes))
        predicted = np.unique(self.validator.logits(sample).argmax(axis=1))
        if len(predicted) == 1 and step >= STEPS_TO_LEAVE_CHANCE:
            raise collapse(step)
        return np.setdiff1d(sample.labels, predicted).tolist()
