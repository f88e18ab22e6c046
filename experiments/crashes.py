"""Kill `train.py` at random moments, start it again each time, and compare it with an unbroken run.

python -m experiments.crashes --kills=20
"""

import argparse
import csv
import random
import re
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import keras
import numpy as np

import roboc_keras  # noqa: F401  (registers the head with Keras)

EPOCHS = 24
COMMAND = [sys.executable, str(Path(__file__).parents[1] / "train.py"), "--dataset=fashion_mnist_sample"]
COMMAND += ["--train_examples=1024", f"--epochs={EPOCHS}"]


def weights(folder: Path) -> np.ndarray:
    return np.concatenate([w.ravel() for w in keras.saving.load_model(folder / "model.keras").get_weights()])


def recorded_epochs(folder: Path) -> int:
    history = folder / "history.csv"
    return len(list(csv.DictReader(history.read_text().splitlines()))) if history.exists() else 0


def killed(folder: Path, delay: float) -> list[int]:
    """Train, and kill the process `delay` seconds after it first ends an epoch. Returns the epochs shown."""
    process = subprocess.Popen([*COMMAND, f"--output_dir={folder}"], stdout=subprocess.PIPE, text=True)
    assert process.stdout is not None
    output = next(line for line in process.stdout if re.search(r"Epoch \d+/", line))
    time.sleep(delay)
    process.kill()
    return [int(epoch) for epoch in re.findall(r"Epoch (\d+)/", output + process.communicate()[0])]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--kills", type=int, default=20)
    parser.add_argument("--within", type=float, default=0.5, help="seconds; about the length of an epoch")
    flags = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        unbroken, broken = Path(scratch, "unbroken"), Path(scratch, "broken")
        subprocess.run([*COMMAND, f"--output_dir={unbroken}"], check=True, capture_output=True)
        chance, most_lost = random.Random(0), 0
        for _ in range(flags.kills):
            recorded = recorded_epochs(broken)
            shown = killed(broken, chance.uniform(0, flags.within))
            assert shown[0] > recorded, "a recorded epoch was repeated"
            assert np.isfinite(weights(broken)).all(), "the best model is damaged"
            most_lost = max(most_lost, shown[-1] - recorded_epochs(broken))
        subprocess.run([*COMMAND, f"--output_dir={broken}"], check=True, capture_output=True)
        print(f"{flags.kills} kills. Most epochs lost to one: {most_lost}. The best model loaded after each.")
        difference = np.abs(weights(broken) - weights(unbroken)).max()
        print(f"Largest difference from the unbroken run's weights: {difference}")


if __name__ == "__main__":
    main()
