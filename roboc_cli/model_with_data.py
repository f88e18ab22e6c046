"""A model, ready to be evaluated, and its test images in its own size and order of classes."""

import dataclasses
from functools import cached_property
from typing import Any, Self

import keras
import numpy as np

from roboc_cli.stored_model import StoredModel
from roboc_keras import adapters, arrays, data
from roboc_keras.evaluation import class_order
from roboc_keras.files import digest
from roboc_keras.inputs import class_count


@dataclasses.dataclass(frozen=True)
class ModelWithData:
    """`rows` are the images of `dataset.test` to score, and `split` says what they are."""

    stored: StoredModel
    surrogate: StoredModel | None
    classifier: keras.Model
    dataset: data.Dataset
    rows: np.ndarray
    split: str

    @classmethod
    def of(cls, stored: StoredModel, surrogate: StoredModel | None, dataset: data.Dataset) -> Self:
        classifier = stored.adapted(dataset.image_shape, surrogate)
        classes = class_count(classifier, dataset.image_shape)
        if names := stored.class_names(classifier, classes):
            dataset = dataset.matched_to(names, classes)
        else:
            dataset = class_order.matched(dataset, classifier, classes)
        assert dataset.test is not None
        return cls(stored, surrogate, classifier, dataset, np.arange(len(dataset.test)), dataset.test_source)

    @property
    def _test(self) -> data.Split:
        assert self.dataset.test is not None
        return self.dataset.test

    @cached_property
    def images(self) -> np.ndarray:
        return arrays.take(self._test.images, self.rows)

    @property
    def labels(self) -> np.ndarray:
        return self._test.labels[self.rows]

    @property
    def files(self) -> list[str] | None:
        files = self._test.files
        return None if files is None else [files[row] for row in self.rows]

    @property
    def copies(self) -> int | None:
        return None if self.dataset.copies is None else int(self.dataset.copies[self.rows].sum())

    def limited_to(self, count: int | None) -> Self:
        """With `count` images that stand for the rest."""
        labels_alone = data.Split(np.empty(0), self.labels)
        chosen = data.subset(dataclasses.replace(self.dataset, test=labels_alone), count)
        return dataclasses.replace(self, rows=self.rows[chosen])

    def shared_with(self, other: ModelWithData) -> Self:
        """With those images of `other`, in its order, that this model has too. Neither trained on them."""
        own = dict(zip(self._identities(), self.rows, strict=True))
        rows = np.array([own[image] for image in other._identities() if image in own])
        if not len(rows):
            raise ValueError(f"{self.dataset.name} has no image that neither model was trained on.")
        split = other.split if self.split == "all images" and len(rows) < len(self._test) else self.split
        return dataclasses.replace(self, rows=rows, split=split)

    def _identities(self) -> list[Any]:
        stored_rows = self._test.rows
        return self.files or (self.rows if stored_rows is None else stored_rows[self.rows]).tolist()

    def settings(self) -> dict[str, Any]:
        """What is evaluated. Raises if the model expects another input range."""
        adapters.require_input_range(self.classifier, self.images, self.labels)
        flags, surrogate = self.stored.flags, self.surrogate
        return {
            "model": flags.name,
            "dataset": self.dataset.name,
            "weights_digest": self.stored.digest(self.classifier, self.images),
            "surrogate": surrogate and surrogate.flags.name,
            "surrogate_digest": surrogate
            and surrogate.digest(adapters.surrogate_of(self.classifier), self.images),
            "preprocess": list(flags.preprocess) if isinstance(flags.preprocess, tuple) else flags.preprocess,
            "data_digest": digest(self.images, self.labels),
            "examples": len(self.rows),
        }
