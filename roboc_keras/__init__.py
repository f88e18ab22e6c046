"""Train image classifiers that withstand adversarial inputs, and find out whether they really do."""

import importlib

_HOME = dict(
    OrthogonalDense="layers", CompactnessLoss="losses", Linf="balls", L2="balls", L1="balls",
    encoder="heads", with_orthogonal_head="heads", class_names="heads", evaluate="evaluation",
    Report="evaluation", export="serving", AdversarialTrainer="training",
)


def __getattr__(name):
    if name in _HOME:
        return getattr(importlib.import_module(f"roboc_keras.{_HOME[name]}"), name)
    if name.startswith("_"):
        raise AttributeError(name)
    return importlib.import_module(f"roboc_keras.{name}")
