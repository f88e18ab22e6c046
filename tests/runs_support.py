import os
import subprocess
import sys
from pathlib import Path

import keras
import numpy as np

import roboc_keras as rk

ROOT = Path(__file__).parents[1]


def tiny_job(folder, **more):
    """Choices for a run of seconds: 4 batches an epoch of learnable 6×6 images, and a model with dropout."""
    random = np.random.RandomState(0)
    labels = np.arange(220) % 3
    images = 0.7 * np.eye(3)[labels, None, None] + 0.3 * random.rand(220, 6, 6, 3)
    pixels = (255 * images).astype(np.uint8)
    np.savez(folder / "data.npz", x_train=pixels, y_train=labels, x_test=pixels[:9, ::-1], y_test=labels[:9])
    keras.utils.set_random_seed(0)
    layers = [keras.layers.Flatten(), keras.layers.Dense(16, "leaky_relu"), keras.layers.Dropout(0.1)]
    model = keras.Sequential(
        [keras.Input((6, 6, 3)), *layers, keras.layers.Dense(8), rk.OrthogonalDense(3, 2.0)]
    )
    model.save(folder / "start.keras")
    choices = {"dataset": str(folder / "data.npz"), "model": str(folder / "start.keras")}
    return (
        choices
        | {"epochs": 3, "batch_size": 64, "epsilon": 0.1, "learning_rate": 0.01, "augment": True}
        | more
    )


def as_flags(choices):
    return [f"--{name}={value}" for name, value in choices.items()]


def start_training(*flags, cwd=None, program=(ROOT / "train.py",), **environment):
    """`train.py` as a user runs it, without the settings that the tests give TensorFlow."""
    inherited = {name: value for name, value in os.environ.items() if not name.startswith("TF_")}
    return subprocess.Popen(
        [sys.executable, *program, *flags],
        cwd=cwd,
        env=inherited | environment,
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
    )


def read_until(process, text):
    for line in process.stdout:
        if text in line:
            return line
    raise AssertionError(f"{text!r} never came: {process.stderr.read()}")


def weights_in(folder):
    return np.concatenate([w.ravel() for w in keras.saving.load_model(folder / "model.keras").get_weights()])
