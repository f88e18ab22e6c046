"""What each ingredient of the fast recipe is worth: short runs that each leave one out.

    python -m experiments.ablation --epochs=3

Figures are on the validation split. Type the same command again to carry on after a stop.
"""

import argparse
import json
from pathlib import Path
from typing import Any

from roboc_cli.startup import load_tensorflow

load_tensorflow()

import keras  # noqa: E402

import roboc_keras as rk  # noqa: E402
from roboc_keras.files import write_json  # noqa: E402

FULL = rk.recipes.resolve({"dataset": "fashion_mnist"}, (28, 28, 1))
UNBOUNDED = {"bound_weight": 0.0, "steps": FULL.steps, "adaptive": False}
VARIANTS: dict[str, dict[str, Any]] = {
    "full, seed 0": {},
    "full, seed 1": {"seed": 1},
    "full, seed 2": {"seed": 2},
    "no bound term": UNBOUNDED,
    "no warm start": {"warm_start": False},
    "no bound term, no warm start": UNBOUNDED | {"warm_start": False},
    "ordinary head": {"method": "pgd_at", "alpha": FULL.alpha, "bound_weight": FULL.bound_weight},
    "no ramp": {"ramp": 0.0},
}
ATTACKS = "apgd-ce30,square1000"


def figures(choices: dict[str, Any], folder: Path) -> dict[str, Any]:
    stored = folder / "validation.json"
    if not stored.exists():
        run = rk.runs.Run(choices, folder)
        if not ((folder / "config.json").exists() and rk.runs.read_config(folder)["finished"]):
            try:
                run.train()
            except ArithmeticError as failure:
                return {"failure": str(failure)}
        classifier, split = keras.saving.load_model(folder / "model.keras"), run.images.validation
        report = rk.evaluate(classifier, split.images, split.labels, run.trainer.attack.ball, attacks=ATTACKS)
        write_json(
            stored, {name: getattr(report, f"{name}_accuracy") for name in ("clean", "robust", "certified")}
        )
    return json.loads(stored.read_text())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--epochs", type=int, default=3)
    parser.add_argument("--only", nargs="+", choices=VARIANTS, default=list(VARIANTS))
    parser.add_argument("--output_dir", type=Path, default=Path("runs/ablation"))
    flags = parser.parse_args()
    print("| Run | Clean | Robust | Certified |\n|---|---|---|---|")
    for name in flags.only:
        folder = flags.output_dir / f"{flags.epochs}_epochs" / name.replace(",", "").replace(" ", "_")
        row = figures({"dataset": "fashion_mnist", "epochs": flags.epochs, **VARIANTS[name]}, folder)
        cells = [row["failure"]] if "failure" in row else [f"{100 * value:.1f}" for value in row.values()]
        print(f"| {name} | {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main()
