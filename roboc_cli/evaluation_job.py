"""What `evaluate.py` does once TensorFlow has loaded."""

import contextlib
import dataclasses
import math
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import tensorflow as tf

from roboc_cli.model_flags import ModelFlags
from roboc_cli.model_with_data import ModelWithData
from roboc_cli.stored_model import StoredModel
from roboc_keras import balls, threats
from roboc_keras.balls import Ball
from roboc_keras.evaluation import Report, assembly, evaluate, longer_proofs, summary
from roboc_keras.evaluation.folder import ReportFolder
from roboc_keras.files import digest

COMPARED = "compared"
"""The folder, inside a report's, of the report on the other model."""


@dataclasses.dataclass(frozen=True)
class Job:
    """The flags."""

    model: ModelFlags
    surrogate: ModelFlags | None
    compare: ModelFlags | None
    dataset: str | None
    data_dir: str | None
    max_value: float | None
    norm: str | None
    epsilon: list[float]
    attacks: str
    prove: float
    radii: bool
    examples: int | None
    batch_size: int | None
    seed: int
    attack_certified: bool
    output_dir: str | None
    overwrite: bool

    def run(self) -> Report:
        try:
            return self._run()
        except (tf.errors.ResourceExhaustedError, MemoryError) as error:
            raise OSError("The evaluation ran out of memory. Give a smaller --batch_size.") from error

    def _run(self) -> Report:
        model, other = self._models()
        threat = self._balls(model)
        print(model.dataset.describe())
        settings = self._settings(model, threat) | {"radii": self.radii or None, "compared_digest": None}
        if other:
            other_threat = [_same_change_per_value(threat[-1], model, other)]
            with _blaming_the_other_model():
                other_settings = self._settings(other, other_threat)
            settings["compared_digest"] = digest(
                [other_settings[name] for name in ("weights_digest", "preprocess", "data_digest")]
            )
        output = Path(self.output_dir).expanduser() if self.output_dir else self._default_output(settings)
        with ReportFolder(output, settings, self.overwrite) as folder:
            if other:
                with (
                    _blaming_the_other_model(),
                    ReportFolder(output / COMPARED, other_settings, self.overwrite) as inner,
                ):
                    inner.finish(other_report := self._report(other, other_threat, inner))
            report = self._report(model, threat, folder)
            if other:
                report = report.compared_with(other_report, other.stored.flags.name)
            print(f"\n{report}\n")
            is_new = folder.finish(report)
        if (still_open := summary.verdict_counts(report)["open"]) and report.certified_accuracy:
            longer = max(10, 4 * report.prove)
            print(
                f"Run this again with --prove={longer:g} to try to decide the {still_open:,} open examples."
            )
        if is_new:
            print(f"Open {output / 'report.html'}")
        else:
            print(f"This report was already in {output}. Add --overwrite to run it again.")
        return report

    def _models(self) -> tuple[ModelWithData, ModelWithData | None]:
        """The model, and the one to compare it with, on the same images."""
        stored = StoredModel.open(self.model)
        surrogate = (
            StoredModel.open(dataclasses.replace(self.surrogate, run_folder=None)) if self.surrogate else None
        )
        name = self.dataset or stored.default_dataset or ""
        data_dir = self.data_dir or stored.data_dir_of(name)
        model = ModelWithData.of(stored, surrogate, stored.test_data(name, data_dir, self.max_value))
        if self.compare is None:
            return model.limited_to(self.examples), None
        with _blaming_the_other_model():
            stored = StoredModel.open(self.compare)
            dataset = stored.test_data(name, data_dir, self.max_value, model.dataset.image_shape)
            other = ModelWithData.of(stored, None, dataset)
        model = model.shared_with(other.shared_with(model)).limited_to(self.examples)
        return model, other.shared_with(model)

    def _balls(self, model: ModelWithData) -> list[Ball]:
        """The threat that the flags name; else the model's own; else the default."""
        norm, own = model.stored.threat(self.norm)
        usual = threats.default_epsilon(norm, model.dataset.image_shape) if own is None else own
        chosen = [balls.named(norm, epsilon) for epsilon in self.epsilon or [usual]]
        threats.require_pixel_units(chosen[-1], model.dataset.image_shape)
        return chosen

    def _settings(self, model: ModelWithData, threat: list[Ball]) -> dict[str, Any]:
        return model.settings() | {
            "norm": threat[0].name,
            "epsilon": [ball.epsilon for ball in threat],
            "attacks": self.attacks,
            "seed": self.seed,
            "attack_certified": self.attack_certified,
            "batch_size": self.batch_size,
        }

    def _report(self, model: ModelWithData, threat: list[Ball], folder: ReportFolder) -> Report:
        """The folder's finished report, that report after longer proofs, or a new one."""
        shared: dict[str, Any] = {
            "prove": self.prove,
            "batch_size": self.batch_size,
            "progress": True,
            "checkpoint_dir": folder.checkpoints,
        }
        if (report := folder.finished) is not None:
            if not longer_proofs.could_decide_more(report, self.prove):
                return dataclasses.replace(report, samples=assembly.samples(model.images, report.verdicts))
            if longer_proofs.can_carry_on(report):
                print(f"Resuming: longer proofs for the open examples of {folder.path}")
                return longer_proofs.carried_on(report, model.classifier, model.images, **shared)
        verb = "Resuming" if folder.unfinished else "Evaluating"
        print(f"{verb}: {len(model.rows):,} images, into {folder.path}")
        report = evaluate(
            model.classifier,
            model.images,
            model.labels,
            threat,
            attacks=self.attacks,
            radii=bool(folder.settings.get("radii")),
            seed=self.seed,
            attack_certified=self.attack_certified,
            check_range=False,
            class_names=model.dataset.class_names,
            files=model.files,
            **shared,
        )
        return _with_data(report, model.split, model.copies)

    def _default_output(self, settings: dict[str, Any]) -> Path:
        run_folder = self.model.run_folder
        parts = [
            "report" if run_folder else self.model.short_name,
            f"via_{self.surrogate.short_name}" if self.surrogate else "",
            "saved_model" if run_folder and "saved_model" in self.model.path.parts[-2:] else "",
            f"vs_{self.compare.short_name}" if self.compare else "",
            Path(settings["dataset"]).stem if self.dataset else "",
            "x".join(map(str, self.model.image_size or ())),
            settings["norm"],
            ",".join(f"{epsilon:.4g}" for epsilon in settings["epsilon"]),
            self.attacks,
            f"first{self.examples}" if self.examples else "",
            f"seed{self.seed}" if self.seed else "",
            "attack_certified" if self.attack_certified else "",
            "radii" if self.radii else "",
        ]
        name = re.sub(r"[^\w.+-]", "+", "_".join(filter(None, parts)))
        return (run_folder or Path("reports")) / (name if len(name) < 80 else name[:70] + digest(name)[:8])


def _same_change_per_value(ball: Ball, model: ModelWithData, other: ModelWithData) -> Ball:
    """The same L1 or L2 radius would be a weaker threat to the model that takes the larger images."""
    ratio = math.prod(other.dataset.image_shape) / math.prod(model.dataset.image_shape)
    return balls.named(ball.name, ball.epsilon * ratio ** {"linf": 0, "l2": 0.5, "l1": 1}[ball.name])


@contextlib.contextmanager
def _blaming_the_other_model() -> Iterator[None]:
    """An error says which model it is about, and names that model's flags."""
    try:
        yield
    except ValueError as error:
        message = re.sub(r"--(?=preprocess|class_names)", "--compare_", str(error))
        raise ValueError(f"--compare: {message}") from error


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
