"""The time to import the library in a new process, beside what each peer needs for an attack on Keras."""

import subprocess
import sys
from functools import partial
from pathlib import Path

from benchmarks import timing

IMPORTS = {
    timing.OURS: "roboc_keras",
    "cleverhans": "keras, cleverhans.tf2.attacks.projected_gradient_descent",
    "foolbox": "keras, foolbox",
    "ART": "keras, art.attacks.evasion, art.estimators.classification",
}


def python(*arguments: str) -> None:
    subprocess.run(
        [sys.executable, *arguments], cwd=Path(__file__).parents[1], capture_output=True, check=True
    )


if __name__ == "__main__":
    jobs = {name: partial(python, "-c", f"import {modules}") for name, modules in IMPORTS.items()}
    times = timing.race(jobs | {"help": partial(python, "train.py", "--help")}, rounds=2)
    help_time = timing.duration(times.pop("help"))
    timing.header("`train.py --help`")
    timing.row("Import", times, help_time)
