import sys
import warnings

import numpy as np
import pytest

from roboc_cli import evaluate as script
from roboc_keras.evaluation import lists
from tests.evaluation.support import Apply, Shift, examples, linear


@pytest.fixture(scope="session")
def bounded():
    return linear()


@pytest.fixture(scope="session")
def unbounded():
    """Shared, so that each attack is traced for it once."""
    return linear(Apply(lambda images: images))


@pytest.fixture
def command(tmp_path, monkeypatch, capsys):
    """Runs the script in an empty folder. Only the attack `fgsm` is real; `square` is spared its tracing."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(script, "load_tensorflow", lambda: None)
    monkeypatch.setattr(warnings, "formatwarning", warnings.formatwarning)
    monkeypatch.setitem(lists.ATTACKS, "square", Shift)
    images, labels = examples()
    np.savez("data.npz", x_test=images, y_test=labels)

    def run(*flags):
        usual = [] if any(flag.startswith("--attacks") for flag in flags) else ["--attacks=square"]
        monkeypatch.setattr(sys, "argv", ["evaluate.py", *usual, *flags])
        run.status = 0
        try:
            script.run()
        except SystemExit as stop:
            run.status = stop.code
            return capsys.readouterr().err
        return capsys.readouterr().out

    return run
