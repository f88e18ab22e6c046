"""The model that `--model` names, what is known of its training, and the images that may score it."""

import dataclasses
import functools
from pathlib import Path
from typing import Any, Self

import keras
import numpy as np

from roboc_cli.startup import PRETRAINED
from roboc_keras import data, provenance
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

    model: keras.Model
    source: Path
    record: Provenance
    default_dataset: str | None
    run: dict[str, Any]

    @classmethod
    def open(cls, name: str, run_folder: Path | None) -> Self:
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
        except (KeyError, TypeError, ValueError):
            raise ValueError(
                f"The config.json of {name} is damaged: it does not state its dataset, norm and epsilon."
            ) from None
        # The paths in a shipped model's config are those of another machine.
        return cls(model, source, record, settings.get("dataset"), config if run_folder else {})

    def digest(self, classifier: keras.Model, images: np.ndarray) -> str:
        """It changes whenever the model does. `classifier` is the model, adapted to `images`."""
        stored = model_files.file_digest(self.source)
        # These may read their weights, and code its functions too, from other files.
        if self.source.suffix.lower() in (".py", ".onnx"):
            return digest(stored, behaviour_digest(classifier, images))
        return stored

    def test_data(
        self, name: str | None, data_dir: str | None, max_value: float | None, size: tuple[int, ...] | None
    ) -> data.Dataset:
        """The images of `name` that did not train the model, in `size` or else its own size and channels."""
        settings = self.run.get("settings", {})
        name = name or self.default_dataset or ""
        is_own = settings.get("dataset") in (name, str(Path(name).expanduser().resolve()))
        height, width, channels = layouts.image_shape_of(self.model) or (None,) * 3
        if size:
            height, width, channels = (*size, channels)[:3]
        load = functools.partial(
            data.load,
            name,
            data_dir=data_dir or (settings.get("data_dir") if is_own else None),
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
