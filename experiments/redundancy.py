"""Figure 3: does a linear encoder of 4×4 images gain from more features, with either head?

Always at the paper's size: the first 2,000 images, 10 epochs at rate 0.1, and the mean of 5 seeds.
"""

from collections.abc import Iterator

import keras
import numpy as np
import tensorflow as tf
from matplotlib.figure import Figure

import roboc_keras as rk
from experiments import study
from experiments.study import Budget, Row

HEADS = {"Orthogonal": rk.OrthogonalDense, "MMC": rk.layers.MaxMahalanobisDense}
POWERS, SEEDS, IMAGES, EPOCHS = range(4, 11), 5, 2000, 10


def shrunk(split: rk.data.Split, count: int | None = None) -> tuple[np.ndarray, np.ndarray]:
    images = tf.image.resize(rk.data.as_pixels(split.images[:count]), (4, 4), antialias=True).numpy()
    return images.reshape(len(images), -1), split.labels[:count]


def measure(budget: Budget) -> Iterator[Row]:
    dataset = rk.data.load(budget.dataset, data_dir=budget.data_dir)
    splits = {"train": shrunk(dataset.train, IMAGES), "test": shrunk(dataset.test, budget.examples)}

    def accuracies(kind: type[rk.layers.CenterDense], width: int, seed: int) -> list[float]:
        keras.utils.set_random_seed(seed)
        head, inputs = kind(dataset.classes), keras.Input(splits["train"][0].shape[1:])
        classifier = keras.Sequential([inputs, keras.layers.Dense(width), head])
        encoder = rk.encoder(classifier)
        encoder.compile(keras.optimizers.SGD(0.1, momentum=0.9), rk.CompactnessLoss(head))
        encoder.fit(*splits["train"], batch_size=128, epochs=EPOCHS, verbose=0)
        return [
            np.mean(np.argmax(classifier(images), axis=1) == labels) for images, labels in splits.values()
        ]

    for name, kind in HEADS.items():
        for power in POWERS:
            means = np.mean([accuracies(kind, 2**power, seed) for seed in range(SEEDS)], axis=0)
            yield {"head": name, "T": power, **dict(zip(splits, map(study.percent, means), strict=True))}


def plot(figure: Figure, rows: list[Row]) -> None:
    panels = figure.subplots(1, 2, sharey=True)
    for axes, split in zip(panels, ("train", "test"), strict=True):
        for (head, points), style in zip(study.grouped(rows, "head").items(), ("o-", "x--"), strict=True):
            axes.plot(study.column(points, "T"), study.column(points, split), style, label=head)
        axes.set(title=split.title(), xlabel="T, for 2^T features")
    panels[0].set_ylabel("Accuracy, %")
    panels[0].legend(frameon=False)


if __name__ == "__main__":
    study.main("redundancy", __doc__, measure, plot, dataset="mnist", examples=None)
