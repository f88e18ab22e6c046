"""The head and its loss on the other backends of Keras, each in a process of its own."""

import importlib.util
import os
import subprocess
import sys
from pathlib import Path

import keras
import pytest

import roboc_keras as rk
from tests.head_support import vector_classifier


@pytest.mark.parametrize("backend", ["jax", "torch"])
def test_layers_and_loss_pass_their_tests_on(backend):
    if importlib.util.find_spec(backend) is None:
        pytest.skip(f"{backend} is not installed")
    tests = [
        "tests/test_layers.py",
        "tests/test_losses.py",
        "tests/test_keras_backends.py",
        "tests/test_backends.py::trainer_needs_tensorflow",
    ]
    result = subprocess.run(
        [sys.executable, "-m", "pytest", "-q", "--tb=short", "-o", "python_functions=test_ trainer_", *tests],
        cwd=Path(__file__).parents[1],
        env=os.environ | {"KERAS_BACKEND": backend},
        capture_output=True,
        text=True,
    )
    assert result.returncode == 0, result.stdout + result.stderr


def trainer_needs_tensorflow():
    """Collected only by the processes above."""
    assert keras.backend.backend() == os.environ["KERAS_BACKEND"]
    objective, attack = rk.objectives.Compactness(alpha=0.3), rk.attacks.PGD(rk.Linf(0.1), steps=2)
    with pytest.raises(RuntimeError, match="needs TensorFlow"):
        rk.AdversarialTrainer(vector_classifier(), objective, attack)
