"""Figure 1: t-SNE of the test images' features after clean training, with either head."""

from collections.abc import Iterator

from matplotlib.figure import Figure
from sklearn.manifold import TSNE

import roboc_keras as rk
from experiments import methods, study
from experiments.study import Budget, Row

HEADS = {"Ordinary head": "Standard", "Orthogonal head": "Orthogonal, α = 1"}


def measure(budget: Budget) -> Iterator[Row]:
    test = budget.test()
    for head, method in HEADS.items():
        classifier = budget.trained(**methods.compared(budget)[method]).classifier
        features = rk.encoder(classifier).predict(rk.data.as_pixels(test.images), verbose=0)
        points = TSNE(random_state=0, perplexity=min(30, len(features) - 1)).fit_transform(features)
        for (x, y), label in zip(points.tolist(), test.labels, strict=True):
            yield {"head": head, "label": int(label), "x": round(x, 2), "y": round(y, 2)}


def plot(figure: Figure, rows: list[Row]) -> None:
    for axes, (head, points) in zip(figure.subplots(1, 2), study.grouped(rows, "head").items(), strict=True):
        x, y, labels = (study.column(points, key) for key in ("x", "y", "label"))
        dots = axes.scatter(x, y, 6, labels, cmap="tab10")
        axes.set(title=head, xticks=[], yticks=[])
    figure.legend(*dots.legend_elements(), title="Class", loc="outside right center", frameon=False)


if __name__ == "__main__":
    study.main("features", __doc__, measure, plot)
