"""Our suites beside pyautoattack's `standard`, on the same weights and images, in one run.

python -m benchmarks.suites --model=trades_mnist.keras --dataset=mnist --examples=1000
"""

import argparse

import keras
import numpy as np
import pyautoattack
import torch

import roboc_keras as rk
from benchmarks import subject
from benchmarks.peers import from_torch, to_torch, torch_twin
from roboc_keras.balls import Ball, named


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
    subject.add_flags(parser, "fashion_mnist", 500)
    parser.add_argument("--norm", default="linf")
    parser.add_argument("--epsilon", type=float, default=0.3)
    parser.add_argument("--suites", nargs="+", default=["default", "autoattack"])
    parser.add_argument("--batch_size", type=int, default=64)
    parser.add_argument("--peer_batch_size", type=int, default=250, help="250 is pyautoattack's default")
    parser.add_argument("--stages", action="store_true", help="also print each of our reports")
    flags = parser.parse_args()

    images, labels = subject.examples(flags)
    ball, clock = named(flags.norm, flags.epsilon), subject.fair_clock(flags)

    results = {}
    for suite in flags.suites:
        classifier, started = subject.classifier(flags), clock()  # Each suite pays for its own compiling.
        report = rk.evaluate(
            classifier, images, labels, ball, attacks=suite, seed=flags.seed, batch_size=flags.batch_size
        )
        results[suite] = report.robust_accuracy, clock() - started
        print(f"{report}\n" if flags.stages else f"{suite}: done", flush=True)

    started = clock()
    adversarial = peer(classifier, images, labels, ball, flags)
    peer_seconds = clock() - started
    peer_accuracy = subject.accuracy(classifier, adversarial, labels)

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
