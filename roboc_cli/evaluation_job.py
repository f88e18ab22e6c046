"""What `evaluate.py` does once TensorFlow has loaded."""

import dataclasses
import re
from pathlib import Path
from typing import Any

import keras
import tensorflow as tf

from roboc_cli.startup import PRETRAINED
from roboc_cli.stored_model import StoredModel
from roboc_keras import adapters, arrays, balls, data, heads, threats
from roboc_keras.adapters import layouts
from roboc_keras.evaluation import Report, class_order, evaluate
from roboc_keras.evaluation.folder import ReportFolder
from roboc_keras.files import digest
from roboc_keras.inputs import class_count
from roboc_keras.provenance import Provenance


@dataclasses.dataclass(frozen=True)
class Job:
    """The flags, and the run folder that the model lies in."""

    model: str
    surrogate: str | None
    image_size: tuple[int, ...] | None
    dataset: str | None
    data_dir: str | None
    max_value: float | None
    preprocess: str | tuple[float, float] | None
    class_names: list[str] | None
    norm: str | None
    epsilon: list[float]
    attacks: str
    examples: int | None
    batch_size: int | None
    seed: int
    attack_certified: bool
    output_dir: str | None
    overwrite: bool
    run_folder: Path | None

    def run(self) -> None:
        try:
            self._run()
        except (tf.errors.ResourceExhaustedError, MemoryError) as error:
            raise OSError("The evaluation ran out of memory. Give a smaller --batch_size.") from error

    def _run(self) -> None:
        stored = StoredModel.open(self.model, self.run_folder)
        surrogate = StoredModel.open(self.surrogate, None) if self.surrogate else None
        dataset = stored.test_data(self.dataset, self.data_dir, self.max_value, self.image_size)
        classifier = self._adapted(stored.model, dataset.image_shape, surrogate and surrogate.model)
        dataset = self._matched(dataset, classifier)
        threat = self._balls(stored.record, dataset.image_shape)
        print(dataset.describe())
        assert dataset.test is not None
        rows = data.subset(dataset, self.examples)
        images, labels = arrays.take(dataset.test.images, rows), dataset.test.labels[rows]
        adapters.require_input_range(classifier, images, labels)
        settings = {
            "model": self.model,
            "dataset": dataset.name,
            "weights_digest": stored.digest(classifier, images),
            "surrogate": self.surrogate,
            "surrogate_digest": surrogate and surrogate.digest(adapters.surrogate_of(classifier), images),
            "preprocess": list(self.preprocess) if isinstance(self.preprocess, tuple) else self.preprocess,
            "data_digest": digest(images, labels),
            "examples": len(labels),
            "norm": threat[0].name,
            "epsilon": [ball.epsilon for ball in threat],
            "attacks": self.attacks,
            "seed": self.seed,
            "attack_certified": self.attack_certified,
            "batch_size": self.batch_size,
        }
        output = Path(self.output_dir).expanduser() if self.output_dir else self._default_output(settings)
        with ReportFolder(output, settings) as folder:
            if report := None if self.overwrite else folder.finished():
                print(f"{report}\n\nThis report was already in {output}. Add --overwrite to run it again.")
                return
            copies = None if dataset.copies is None else int(dataset.copies[rows].sum())
            print(
                f"{'Resuming' if folder.unfinished else 'Evaluating'}: {len(labels):,} images, into {output}"
            )
            report = evaluate(
                classifier,
                images,
                labels,
                threat,
                attacks=self.attacks,
                seed=self.seed,
                batch_size=self.batch_size,
                attack_certified=self.attack_certified,
                check_range=False,
                class_names=dataset.class_names,
                progress=True,
                checkpoint_dir=folder.checkpoints,
            )
            report = _with_data(report, dataset.test_source, copies)
            print(f"\n{report}\n")
            folder.finish(report)
        print(f"Open {output / 'report.html'}")

    def _adapted(
        self, model: keras.Model, shape: tuple[int, ...], surrogate: keras.Model | None
    ) -> keras.Model:
        try:
            return adapters.adapt(model, shape, self.preprocess, surrogate)
        except ValueError as error:
            if self.image_size or surrogate or layouts.image_shape_of(model):
                raise
            raise ValueError(
                f"{str(error).rstrip('.')}. If the model takes another size or other channels, pass "
                "--image_size, such as 224x224x3."
            ) from error

    def _matched(self, dataset: data.Dataset, classifier: keras.Model) -> data.Dataset:
        """`dataset`, with labels that count the outputs of `classifier`."""
        classes = class_count(classifier, dataset.image_shape)
        if self.class_names and not len(self.class_names) == len(set(self.class_names)) == classes:
            raise ValueError(f"--class_names must give each of the model's {classes} outputs its own name.")
        # A converted file has lost its names, but its surrogate has the same outputs.
        surrogate = adapters.surrogate_of(classifier)
        names = (
            self.class_names or heads.class_names(classifier) or (surrogate and heads.class_names(surrogate))
        )
        return (
            dataset.matched_to(names, classes) if names else class_order.matched(dataset, classifier, classes)
        )

    def _balls(self, record: Provenance, image_shape: tuple[int, ...]) -> list[balls.Ball]:
        """The threat that the flags name; else the model's own; else the default."""
        norm = self.norm or record.norm or threats.DEFAULT_NORM
        own = record.epsilon if norm == record.norm else None
        usual = threats.default_epsilon(norm, image_shape) if own is None else own
        chosen = [balls.named(norm, epsilon) for epsilon in self.epsilon or [usual]]
        threats.require_pixel_units(chosen[-1], image_shape)
        return chosen

    def _default_output(self, settings: dict[str, Any]) -> Path:
        model = Path(self.model.removeprefix(PRETRAINED)).expanduser().resolve()
        parts = [
            "report" if self.run_folder else _short_name(self.model),
            f"via_{_short_name(self.surrogate)}" if self.surrogate else "",
            "saved_model" if self.run_folder and "saved_model" in model.parts[-2:] else "",
            Path(settings["dataset"]).stem if self.dataset else "",
            "x".join(map(str, self.image_size or ())),
            settings["norm"],
            ",".join(f"{epsilon:.4g}" for epsilon in settings["epsilon"]),
            self.attacks,
            f"first{self.examples}" if self.examples else "",
            f"seed{self.seed}" if self.seed else "",
            "attack_certified" if self.attack_certified else "",
        ]
        name = re.sub(r"[^\w.+-]", "+", "_".join(filter(None, parts)))
        return (self.run_folder or Path("reports")) / (
            name if len(name) < 80 else name[:70] + digest(name)[:8]
        )


def _short_name(model: str) -> str:
    """Conversions of one model often differ only in their suffix, so theirs is kept."""
    path = Path(model.removeprefix(PRETRAINED)).expanduser().resolve()
    return path.stem if path.suffix == ".keras" or path.is_dir() else path.name


def _with_data(report: Report, split: str, copies: int | None) -> Report:
    """`report`, saying which images it scored, and what about them flatters the model."""
    warnings = list(report.warnings)
    if split == "validation":
        warnings.append(
            "These are validation images, not test images. They flatter a model whose best epoch was chosen "
            "on them."
        )
    if copies:
        points = 100 * copies / report.examples
        warnings.append(
            f"{copies:,} of the {report.examples:,} images are copies of images in the training split. For a "
            f"model trained on it, the figures may be up to {points:.3g} points too high."
        )
    return dataclasses.replace(report, split=split, copies=copies, warnings=tuple(warnings))
