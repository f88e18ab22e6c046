"""What `evaluate.py` does once TensorFlow has loaded."""

import dataclasses
import re
from pathlib import Path
from typing import Any

import keras

from roboc_cli.evaluate import PRETRAINED
from roboc_keras import balls, data
from roboc_keras.evaluation import evaluate, loading, paper
from roboc_keras.evaluation.folder import ReportFolder
from roboc_keras.evaluation.journal import digest
from roboc_keras.inputs import class_count
from roboc_keras.models import shipped
from roboc_keras.runs import read_config


@dataclasses.dataclass(frozen=True)
class Job:
    """The flags, and the run folder that the model lies in."""

    model: str
    dataset: str | None
    data_dir: str | None
    norm: str | None
    epsilon: list[float]
    attacks: str
    examples: int | None
    batch_size: int
    seed: int
    attack_certified: bool
    output_dir: str | None
    overwrite: bool
    run_folder: Path | None

    def run(self) -> None:
        classifier, source, trained = self._classifier()
        dataset = self._dataset(classifier, trained)
        assert dataset.test is not None
        images, labels = dataset.test.images[: self.examples], dataset.test.labels[: self.examples]
        norm = self.norm or trained.get("norm", "linf")
        usual = trained["epsilon"] if norm == trained.get("norm") else paper.budget(norm, images.shape[-1])
        epsilons = self.epsilon or [usual]
        settings = {
            "model": self.model,
            "dataset": dataset.name,
            "weights_digest": loading.fingerprint(source),
            "data_digest": digest(images, labels),
            "examples": len(labels),
            "norm": norm,
            "epsilon": epsilons,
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
            print(
                f"{'Resuming' if folder.unfinished else 'Evaluating'}: {len(labels):,} images, into {output}"
            )
            report = evaluate(
                classifier,
                images,
                labels,
                [balls.named(norm, epsilon) for epsilon in epsilons],
                attacks=self.attacks,
                seed=self.seed,
                batch_size=self.batch_size,
                attack_certified=self.attack_certified,
                class_names=dataset.class_names,
                progress=True,
                checkpoint_dir=folder.checkpoints,
            )
            print(f"\n{report}\n")
            folder.finish(report)
        print(f"Open {output / 'report.html'}")

    def _classifier(self) -> tuple[keras.Model, Path, dict[str, Any]]:
        """The classifier, where it is stored, and what is known of its training."""
        if self.model.startswith(PRETRAINED):
            name = self.model.removeprefix(PRETRAINED)
            trained = {"dataset": name, "norm": "linf", "epsilon": 0.3}
            return shipped.pretrained(name), shipped.FOLDER / name / "model.keras", trained
        source = loading.locate(self.model)
        trained = read_config(self.run_folder)["settings"] if self.run_folder else {}
        return loading.load_classifier(source), source, trained

    def _dataset(self, classifier: keras.Model, trained: dict[str, Any]) -> data.Dataset:
        name = self.dataset or trained["dataset"]
        trained_on = trained.get("dataset") in (name, str(Path(name).expanduser().resolve()))
        shape = getattr(classifier, "input_shape", None) or (None,) * 4
        if not isinstance(shape, tuple) or len(shape) != 4:
            raise ValueError(
                f"The model must take images (batch, height, width, channels), but takes {shape}."
            )
        _, height, width, channels = shape
        dataset = data.load(
            name,
            data_dir=self.data_dir or (trained.get("data_dir") if trained_on else None),
            image_size=(height, width) if height and width else None,
            channels=channels if channels in (1, 3) else None,
            splits=("test",),
            trained_on=trained_on,
        )
        return dataset.matched_to(
            loading.class_names(classifier), class_count(classifier, dataset.image_shape)
        )

    def _default_output(self, settings: dict[str, Any]) -> Path:
        model = Path(self.model.removeprefix(PRETRAINED)).resolve()
        parts = [
            "report" if self.run_folder else model.stem,
            "saved_model" if self.run_folder and "saved_model" in model.parts[-2:] else "",
            Path(settings["dataset"]).stem if self.dataset else "",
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
