"""The studies' plumbing, on a tiny budget. Their figures come from full runs."""

import csv

import numpy as np
import pytest
from PIL import Image

import roboc_keras as rk
from experiments import centers, methods, study
from roboc_keras import recipes


@pytest.mark.parametrize("full", [False, True])
def test_every_compared_method_is_a_valid_run_and_only_the_default_has_a_bound_term(full):
    budget = study.Budget(full, "fashion_mnist", None, 3, 10)
    settings = {
        name: recipes.resolve(budget.choices(**choices), (28, 28, 1))
        for name, choices in methods.compared(budget).items()
    }
    assert {each.method for each in settings.values()} == set(recipes.METHODS)
    assert [name for name, each in settings.items() if each.bound_weight] == ["Default recipe"]


def test_a_study_writes_its_table_and_plot_and_trains_nothing_twice(tmp_path, monkeypatch):
    def measure(budget):
        trained = budget.trained(method="standard", train_examples=256)
        yield {"run": "α", **study.bracket(trained.score(budget.test(), attacks="square5"))}

    def plot(figure, rows):
        figure.subplots().plot(study.column(rows, "clean"))

    def run():
        study.main("tiny", "", measure, plot)
        with (tmp_path / "runs/studies/tiny_fashion_mnist_sample_1_n20.csv").open(encoding="utf-8") as file:
            return list(csv.DictReader(file))

    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("sys.argv", ["tiny", "--dataset=fashion_mnist_sample", "--epochs=1", "--examples=20"])
    first = run()
    assert float(first[0]["robust"]) <= float(first[0]["clean"])
    assert np.ptp(Image.open(next(tmp_path.glob("runs/studies/*.png")))) > 0
    monkeypatch.delattr(rk.runs.Run, "train")
    monkeypatch.delattr(rk.attacks.Square, "_run")
    assert run() == first


def test_the_timed_builders_of_the_simplex_agree():
    np.testing.assert_allclose(centers.entry_by_entry(16, 10), rk.centers.max_mahalanobis(16, 10), atol=1e-7)
