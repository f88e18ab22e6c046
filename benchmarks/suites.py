"""Our suites beside pyautoattack's `standard`, on the same weights and images, in one run.

python -m benchmarks.suites --model=trades_mnist.keras --dataset=mnist --examples=1000
"""

import argparse
import time

import keras
import numpy as np
import pyautoattack
import torch

import roboc_keras as rk
from benchmarks.peers import from_torch, to_torch, torch_twin
from roboc_keras.balls import Ball, named
from roboc_keras.evaluation import load_classifier


def peer(
    classifier: keras.Model, images: np.ndarray, labels: np.ndarray, ball: Ball, flags: argparse.Namespace
) -> np.ndarray:
    suite = pyautoattack.AutoAttack(
        torch_twin(classifier), norm=ball.name.title(), eps=ball.epsilon, seed=flags.seed
    )
    adversarial, _ = suite.run_standard_evaluation(
        to_torch(images), torch.tensor(labels), batch_size=flags.peer_batch_size
    )
    return from_torch(adversarial)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", help="a .keras file or a run; by default, the shipped Fashion-MNIST model")
    parser.add_argument("--dataset", default="fashion_mnist")
    parser.add_argument("--data_dir")
    parser.add_argument("--examples", type=int, default=500)
    parser.add_argument("--skip", type=int, default=0, help="test images to pass over first")
    parser.add_argument("--norm", default="linf")
    parser.add_argument("--epsilon", type=float, default=0.3)
    parser.add_argument("--suites", nargs="+", default=["default", "autoattack"])
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--batch_size", type=int, default=64)
    parser.add_argument("--peer_batch_size", type=int, default=250, help="250 is pyautoattack's default")
    parser.add_argument("--cpu_time", action="store_true", help="time the process, for a busy machine")
    parser.add_argument("--stages", action="store_true", help="also print each of our reports")
    flags = parser.parse_args()

    def fresh() -> keras.Model:
        """A copy with no compiled graphs, so that each suite pays for its own."""
        return load_classifier(flags.model) if flags.model else rk.models.pretrained("fashion_mnist")

    test = rk.data.load(flags.dataset, data_dir=flags.data_dir, splits=("test",)).test
    chosen = slice(flags.skip, flags.skip + flags.examples)
    images, labels = rk.data.as_pixels(test.images[chosen]), test.labels[chosen]
    ball, clock = named(flags.norm, flags.epsilon), time.process_time if flags.cpu_time else time.perf_counter

    results = {}
    for suite in flags.suites:
        classifier, started = fresh(), clock()
        report = rk.evaluate(
            classifier, images, labels, ball, attacks=suite, seed=flags.seed, batch_size=flags.batch_size
        )
        results[suite] = report.robust_accuracy, clock() - started
        print(f"{report}\n" if flags.stages else f"{suite}: done", flush=True)

    started = clock()
    adversarial = peer(classifier, images, labels, ball, flags)
    peer_seconds = clock() - started
    peer_accuracy = np.mean(classifier.predict(adversarial, verbose=0).argmax(axis=1) == labels)

    certified = "none" if report.certified_accuracy is None else f"{report.certified_accuracy:.2%}"
    print(f"\n{len(labels)} images, {ball}: clean {report.clean_accuracy:.2%}, certified {certified}.")
    print("Our times include certification and compilation. Neither side's include imports.\n")
    print(
        "| Suite | Robust accuracy | Points above the peer | Seconds | Times sooner |\n|---|---|---|---|---|"
    )
    for name, (accuracy, seconds) in {"pyautoattack": (peer_accuracy, peer_seconds), **results}.items():
        gap = 100 * (accuracy - peer_accuracy)
        print(f"| {name} | {accuracy:.2%} | {gap:+.2f} | {seconds:.1f} | {peer_seconds / seconds:.1f}× |")


if __name__ == "__main__":
    main()
