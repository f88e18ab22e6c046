"""Is α = 1 robust? Clean training by the paper's recipe, under the paper's PGD, ours, and AutoAttack."""

from collections.abc import Iterator

import numpy as np
from matplotlib.figure import Figure

import roboc_keras as rk
from experiments import study
from experiments.study import Budget, Row
from roboc_keras.evaluation import paper

SCALES = (10.0, 20.0)
"""That of the paper's text, and that of its code for α = 1."""


def measure(budget: Budget) -> Iterator[Row]:
    test = budget.test()
    images = rk.data.as_pixels(test.images)
    for scale in SCALES:
        trained = budget.trained(recipe="paper", alpha=1.0, scale=scale)
        classifier, ball = trained.classifier, trained.run.settings.ball
        logits = np.sort(classifier.predict(images, verbose=0), axis=1)
        report = trained.score(test, attacks="autoattack")
        row = {"s": scale, "median logit gap": round(float(np.median(logits[:, -1] - logits[:, -2])), 1)}
        row["clean"] = study.percent(report.clean_accuracy)
        for name, attack in {
            "the paper's FGSM": rk.attacks.FGSM(ball, loss=paper.LOSS),
            "the paper's PGD50": rk.attacks.PGD(ball, 50, ball.epsilon / 30, loss=paper.LOSS),
            "our PGD50": rk.attacks.PGD(ball, 50, ball.epsilon / 30, early_stop=True),
        }.items():
            attacked = classifier.predict(attack(classifier, images, test.labels), verbose=0)
            row[name] = study.percent(np.mean(attacked.argmax(axis=1) == test.labels))
        yield row | {"AutoAttack": study.percent(report.robust_accuracy)}


def plot(figure: Figure, rows: list[Row]) -> None:
    for axes, row in zip(figure.subplots(1, len(rows), sharey=True), rows, strict=True):
        names = list(row)[2:]
        axes.bar_label(axes.barh(names, [float(row[name]) for name in names]), fmt="%.1f", padding=3)
        axes.set(title=f"s = {float(row['s']):g}", xlabel="Accuracy, %", xlim=(0, 105))
    axes.invert_yaxis()


if __name__ == "__main__":
    study.main("saturation", __doc__, measure, plot, examples=500)
