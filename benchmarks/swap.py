"""Whether a network with ReLU features keeps its accuracy when it is given an orthogonal head."""

import argparse

import keras
import numpy as np
from keras import layers

import roboc_keras as rk
from roboc_keras.data import Dataset, as_pixels
from roboc_keras.heads import head


def fine_tuned_accuracies(
    dataset: Dataset, epochs: int, more_epochs: int, controls: bool = False
) -> dict[str, float]:
    """Test accuracy of an ordinary network, of its swapped copy and, as `controls`, of the alternatives."""
    assert dataset.train is not None and dataset.test is not None
    images, test_images = as_pixels(dataset.train.images), as_pixels(dataset.test.images)
    labels, test_labels = dataset.train.labels, dataset.test.labels

    def train(model: keras.Model, loss: object, epochs: int) -> None:
        rate = keras.optimizers.schedules.CosineDecay(3e-3, epochs * -(-len(images) // 128))
        model.compile(keras.optimizers.Adam(rate), loss, steps_per_execution=10)
        model.fit(images, labels, batch_size=128, epochs=epochs, verbose=0)

    def accuracy(model: keras.Model) -> float:
        return float(np.mean(np.argmax(model(test_images), axis=1) == test_labels))

    keras.utils.set_random_seed(0)
    original = keras.Sequential(
        [
            keras.Input(images.shape[1:]),
            layers.Conv2D(16, 3, strides=2, activation="relu"),
            layers.Conv2D(32, 3, strides=2, activation="relu"),
            layers.Flatten(),
            layers.Dense(128, "relu"),
            layers.Dense(dataset.classes, "softmax"),
        ]
    )
    train(original, "sparse_categorical_crossentropy", epochs)
    swapped = rk.with_orthogonal_head(original)
    results = {"original": accuracy(original), "swapped, before fine-tuning": accuracy(swapped)}
    train(rk.encoder(swapped), rk.CompactnessLoss(head(swapped)), more_epochs)
    results["swapped, fine-tuned"] = accuracy(swapped)
    if controls:
        body = keras.models.clone_model(rk.encoder(original))
        body.set_weights(rk.encoder(original).get_weights())
        bare = keras.Sequential([body, rk.OrthogonalDense(dataset.classes)])
        train(body, rk.CompactnessLoss(head(bare)), more_epochs)
        results["head straight on the ReLU, fine-tuned"] = accuracy(bare)
        train(original, "sparse_categorical_crossentropy", more_epochs)
        results["original, trained as much longer"] = accuracy(original)
    return results


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--dataset", default="fashion_mnist_sample")
    dataset = rk.data.load(parser.parse_args().dataset)
    results = fine_tuned_accuracies(dataset, epochs=3, more_epochs=3, controls=True)
    print("| Model | Test accuracy (%) | Ratio to the original |\n|---|---|---|")
    for name, value in results.items():
        print(f"| {name} | {100 * value:.2f} | {value / results['original']:.3f} |")


if __name__ == "__main__":
    main()
