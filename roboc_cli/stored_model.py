"""The model that `--model` names, what is known of its training, and the images that may score it."""

import dataclasses
import functools
import itertools
from collections.abc import Sequence
from pathlib import Path
from typing import Any, Self

import keras
import numpy as np

from roboc_cli.model_flags import ModelFlags
from roboc_cli.startup import PRETRAINED
from roboc_keras import adapters, data, heads, provenance, threats
from roboc_keras.adapters import layouts
from roboc_keras.evaluation import model_files
from roboc_keras.evaluation.model_under_test import behaviour_digest
from roboc_keras.files import digest
from roboc_keras.models import shipped
from roboc_keras.provenance import Provenance
from roboc_keras.runs import read_config
from roboc_keras.runs.splits import TrainingSet


@dataclasses.dataclass(frozen=True)
class StoredModel:
    """`model` is not adapted yet. `run` is the `config.json` of the run that the model lies in, or empty."""

    flags: ModelFlags
    model: keras.Model
    source: Path
    record: Provenance
    default_dataset: str | None
    run: dict[str, Any]

    @classmethod
    def open(cls, flags: ModelFlags) -> Self:
        name, run_folder = flags.name, flags.run_folder
        if name.startswith(PRETRAINED):
            model = shipped.pretrained(name := name.removeprefix(PRETRAINED))
            source = shipped.FOLDER / name / "model.keras"
            config = read_config(source.parent)
        else:
            source = model_files.locate(name)
            config = read_config(run_folder) if run_folder else {}
            model = model_files.load_classifier(name)
        settings, record = config.get("settings", {}), provenance.of(model) or Provenance()
        try:
            if config and record.norm is None:
                record = dataclasses.replace(record, norm=settings["norm"], epsilon=settings["epsilon"])
            if config and not isinstance(settings["dataset"], str):
                raise ValueError
        except KeyError, TypeError, ValueError:
            raise ValueError(
                f"The config.json of {name} is damaged: it does not state its dataset, norm and epsilon."
            ) from None
        # The paths in a shipped model's config are those of another machine.
        return cls(flags, model, source, record, settings.get("dataset"), config if run_folder else {})

    def digest(self, classifier: keras.Model, images: np.ndarray) -> str:
        """It changes whenever the model does. `classifier` is the model, adapted to `images`."""
        stored = model_files.file_digest(self.source)
        # These may read their weights, and code its functions too, from other files.
        if self.source.suffix.lower() in (".py", ".onnx"):
            return digest(stored, behaviour_digest(classifier, images))
        return stored

    def threat(self, norm: str | None) -> tuple[str, float | None]:
        """`norm`, or else the model's or the default one; and the model's ε if it has one in that norm."""
        norm = norm or self.record.norm or threats.DEFAULT_NORM
        return norm, self.record.epsilon if norm == self.record.norm else None

    def image_shape(self) -> tuple[int | None, ...]:
        """The height, width and channels of `--image_size`, or else the model's. None is unknown."""
        height, width, channels = layouts.image_shape_of(self.model) or (None,) * 3
        return (*(self.flags.image_size or (height, width)), channels)[:3]

    def adapted(self, shape: tuple[int, ...], surrogate: StoredModel | None = None) -> keras.Model:
        try:
            return adapters.adapt(self.model, shape, self.flags.preprocess, surrogate and surrogate.model)
        except ValueError as error:
            if self.flags.image_size or surrogate or layouts.image_shape_of(self.model):
                raise
            raise ValueError(
                f"{str(error).rstrip('.')}. If the model takes another size or other channels, pass "
                "--image_size, such as 224x224x3."
            ) from error

    def class_names(self, classifier: keras.Model, classes: int) -> Sequence[str] | None:
        """Those of `--class_names`, or else those that `classifier`, the adapted model, has."""
        given = self.flags.class_names
        if given and not len(given) == len(set(given)) == classes:
            raise ValueError(f"--class_names must give each of the model's {classes} outputs its own name.")
        # A converted file has lost its names, but its surrogate has the same outputs.
        surrogate = adapters.surrogate_of(classifier)
        return given or heads.class_names(classifier) or (surrogate and heads.class_names(surrogate))

    def data_dir_of(self, name: str) -> str | None:
        """Where the model's run found the dataset `name`, if that is the one that it trained on."""
        return self.run["settings"].get("data_dir") if self._is_own(name) else None

    def _is_own(self, name: str) -> bool:
        return self.run.get("settings", {}).get("dataset") in (name, str(Path(name).expanduser().resolve()))

    def test_data(
        self, name: str, data_dir: str | None, max_value: float | None, usual_shape: Sequence[int] = ()
    ) -> data.Dataset:
        """The images of `name` that did not train the model, in its shape, `usual_shape` or their own."""
        is_own, stated = self._is_own(name), self.image_shape()
        height, width, channels = (
            side or usual for side, usual in itertools.zip_longest(stated, usual_shape)
        )
        load = functools.partial(
            data.load,
            name,
            data_dir=data_dir,
            image_size=(height, width) if height and width else None,
            channels=channels if channels in (1, 3) else None,
            max_value=max_value,
        )
        if self.record.sketch or not self.run:
            return load(splits=("test",), trained_on=self.record.sketch or False)
        # A run without a sketch held images back by file name, and knows its data only as a whole.
        load = functools.partial(load, hold_back="name")
        dataset = load(splits=("test",), trained_on=is_own)
        if not is_own and dataset.test_source == "all images" and self._trained_on(load):
            return load(splits=("test",), trained_on=True)
        return dataset

    def _trained_on(self, load: functools.partial[data.Dataset]) -> bool:
        try:
            images = TrainingSet(
                load(splits=("train",)), self.run["settings"].get("train_examples"), by_class=False
            )
        except ValueError:  # Nothing could have trained on it.
            return False
        return images.fingerprint() == self.run.get("data_fingerprint")
