"""What `predict.py` does once TensorFlow has loaded."""

import csv
import dataclasses
import itertools
import math
import sys
from collections.abc import Iterator, Sequence

import keras
import numpy as np

from roboc_cli.model_flags import ModelFlags
from roboc_cli.stored_model import StoredModel
from roboc_keras import balls, forward, threats
from roboc_keras.data import as_pixels, unlabelled
from roboc_keras.data.images import Shape
from roboc_keras.data.sketch import Sketch
from roboc_keras.evaluation import summary
from roboc_keras.evaluation.model_under_test import ModelUnderTest
from roboc_keras.evaluation.spreadsheet import as_text
from roboc_keras.inputs import class_count
from roboc_keras.serving.prediction import Predictor


@dataclasses.dataclass
class Job:
    """The flags. Standard output gets the table alone."""

    model: ModelFlags
    norm: str | None
    epsilon: float | None
    certify: bool
    max_value: float | None
    _failures: int = 0

    def run(self, paths: Sequence[str]) -> int:
        """Returns how many files could not be classified."""
        files = unlabelled.listed(paths)
        stored = StoredModel.open(self.model)
        shape = _image_shape(stored)
        classifier = stored.adapted(shape)
        classes = class_count(classifier, shape)
        names = [as_text(str(name)) for name in stored.class_names(classifier, classes) or range(classes)]
        sketch = stored.record.sketch
        white = self.max_value or (Sketch.from_json(sketch).max_value if sketch else None)
        readable = self._readable(unlabelled.decoded(files, shape, white))
        size, predictor = forward.batch_size(classifier, shape), None
        # On Windows, a redirected stream would otherwise lose the characters that its code page lacks.
        sys.stdout.reconfigure(encoding="utf-8")  # type: ignore[union-attr]
        table = csv.writer(sys.stdout, lineterminator="\n")
        while batch := list(itertools.islice(readable, size)):
            images = np.stack([pixels for _, pixels in batch])
            if predictor is None:
                ball = self._ball(stored, classifier, images)
                predictor = Predictor(classifier, images, ball)
                if stored.record.temperature == 1:
                    _note("The model has no fitted temperature, so its probabilities are not calibrated.")
                table.writerow(["file", "class", "probability", *(["certified"] if ball else [])])
            found = predictor(images)
            for row, (file, _) in enumerate(batch):
                if math.isnan(probability := found.probabilities[row]):
                    self._fail(f"The model returns NaN for {file}.")
                    continue
                certified = [] if found.certified is None else [str(found.certified[row]).lower()]
                table.writerow([as_text(file), names[found.classes[row]], f"{probability:.6g}", *certified])
        return self._failures

    def _readable(
        self, decoded: Iterator[tuple[str, np.ndarray | ValueError]]
    ) -> Iterator[tuple[str, np.ndarray]]:
        for file, pixels in decoded:
            if isinstance(pixels, ValueError):
                self._fail(str(pixels))
            else:
                yield file, pixels

    def _ball(self, stored: StoredModel, classifier: keras.Model, images: np.ndarray) -> balls.Ball | None:
        """The ball to certify: that of the flags, or else the model's own if bounds cover the model."""
        if not self.certify:
            return None
        norm, own = stored.threat(self.norm)
        epsilon = own if self.epsilon is None else self.epsilon
        if epsilon is None:
            if self.norm:
                raise ValueError(f"The model states no radius in {norm}, so --epsilon is needed.")
            return None
        threats.require_pixel_units(ball := balls.named(norm, epsilon), images.shape[1:])
        if obstacle := ModelUnderTest(classifier, as_pixels(images[:4]), None).obstacle():
            if self.epsilon is not None:
                raise ValueError(f"--epsilon asks for certificates, and there can be none. {obstacle}")
            return None
        _note(f"Certified means proved within {norm.capitalize()} epsilon {summary.epsilon_text(epsilon)}.")
        return ball

    def _fail(self, message: str) -> None:
        self._failures += 1
        _note(message)


def _image_shape(stored: StoredModel) -> Shape:
    height, width, channels = stored.image_shape()
    if not (height and width):
        raise ValueError(
            "The model does not state the size of its images. Pass --image_size, such as 224x224x3."
        )
    return height, width, channels or 3


def _note(message: str) -> None:
    print(message, file=sys.stderr)
