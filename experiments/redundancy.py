"""Figure 3: does a linear encoder of 4×4 images gain from more features, with either head?

Always at the paper's size: the first 2,000 images, 10 epochs at rate 0.1, and the mean of 5 seeds.
"""

import itertools
from collections.abc import Iterator

import keras
import numpy as np
import tensorflow as tf
from matplotlib.figure import Figure

import roboc_keras as rk
from experiments import study
from experiments.study import Budget, Row

HEADS = {"Orthogonal": rk.OrthogonalDense, "MMC": rk.layers.MaxMahalanobisDense}
POWERS, SEEDS, IMAGES, EPOCHS, RATE = range(4, 11), 5, 2000, 10, 0.1


def shrunk(split: rk.data.Split, count: int | None = None) -> tuple[np.ndarray, np.ndarray]:
    images = tf.image.resize(rk.data.as_pixels(split.images[:count]), (4, 4), antialias=True).numpy()
    return images.reshape(len(images), -1), split.labels[:count]


def measure(budget: Budget) -> Iterator[Row]:
    dataset = rk.data.load(budget.dataset, data_dir=budget.data_dir)
    splits = {"train": shrunk(dataset.train, IMAGES), "test": shrunk(dataset.test, budget.examples)}

    for (name, kind), power in itertools.product(HEADS.items(), POWERS):
        dense, head = keras.layers.Dense(2**power), kind(dataset.classes)
        classifier = keras.Sequential([keras.Input(splits["train"][0].shape[1:]), dense, head])
        encoder = rk.encoder(classifier)
        encoder.compile(keras.optimizers.SGD(momentum=0.9), rk.CompactnessLoss(head))
        # Summing the squares in place of averaging them is the same as a rate 2^T times as high.
        for loss, rate in (("mean", RATE), ("sum", RATE * 2**power)):
            scores = []
            for seed in range(SEEDS):
                restart(encoder, rate, seed)
                encoder.fit(*splits["train"], batch_size=128, epochs=EPOCHS, verbose=0)
                scores.append([np.mean(np.argmax(classifier(x), axis=1) == y) for x, y in splits.values()])
            means = dict(zip(splits, map(study.percent, np.mean(scores, axis=0)), strict=True))
            yield {"loss": loss, "head": name, "T": power, **means}


def restart(encoder: keras.Model, rate: float, seed: int) -> None:
    """Fresh weights and momentum in the same variables, so that the compiled step serves every run."""
    keras.utils.set_random_seed(seed)
    kernel, bias = encoder.trainable_weights
    for variable in (bias, *encoder.optimizer.variables):
        variable.assign(keras.ops.zeros_like(variable))
    kernel.assign(keras.initializers.GlorotUniform(seed)(kernel.shape))
    encoder.optimizer.learning_rate = rate


def plot(figure: Figure, rows: list[Row]) -> None:
    panels = figure.subplots(1, 2, sharey=True)
    for axes, (loss, of_loss) in zip(panels, study.grouped(rows, "loss").items(), strict=True):
        for (head, points), colour in zip(study.grouped(of_loss, "head").items(), ("C0", "C1"), strict=True):
            for split, style in (("train", "o-"), ("test", "x--")):
                powers, accuracies = study.column(points, "T"), study.column(points, split)
                axes.plot(powers, accuracies, style, color=colour, label=f"{head}, {split}")
        axes.set(title=f"The loss as a {loss} over features", xlabel="T, for 2^T features")
    panels[0].set_ylabel("Accuracy, %")
    panels[1].legend(frameon=False)


if __name__ == "__main__":
    study.main("redundancy", __doc__, measure, plot, dataset="mnist", examples=None)
