"""Our suites beside pyautoattack's `standard`, on the same weights and images, in one run.

python -m benchmarks.suites --model=trades_mnist.keras --dataset=mnist --examples=1000
python -m benchmarks.suites --model=pretrained:cifar10 --dataset=cifar10 --suites default --peer_examples=100
"""

import argparse

import keras
import numpy as np
import pyautoattack
import torch
from tabulate import tabulate

import roboc_keras as rk
from benchmarks import subject
from benchmarks.peers import from_torch, to_torch, torch_twin
from roboc_keras.balls import Ball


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
    subject.add_threat_flags(parser)
    parser.add_argument("--suites", nargs="+", default=["default", "autoattack"])
    parser.add_argument("--batch_size", type=int, default=64)
    parser.add_argument("--peer_batch_size", type=int, default=250, help="250 is pyautoattack's default")
    parser.add_argument("--peer_examples", type=int, help="run the peer on only so many, and scale its time")
    parser.add_argument("--stages", action="store_true", help="also print each of our reports")
    flags = parser.parse_args()

    images, labels = subject.examples(flags)
    ball, clock = subject.ball(flags, images), subject.fair_clock(flags)

    results = {}
    for suite in flags.suites:
        classifier, started = subject.classifier(flags), clock()  # Each suite pays for its own compiling.
        report = rk.evaluate(
            classifier, images, labels, ball, attacks=suite, seed=flags.seed, batch_size=flags.batch_size
        )
        results[suite] = np.isin(report.verdicts, ("open", "proved")), clock() - started
        print(f"{report}\n" if flags.stages else f"{suite}: done", flush=True)

    shared, started = slice(flags.peer_examples), clock()
    adversarial = peer(classifier, images[shared], labels[shared], ball, flags)
    peer_seconds = clock() - started
    peer_robust = subject.correct(classifier, adversarial, labels[shared])

    certified = "none" if report.certified_accuracy is None else f"{report.certified_accuracy:.2%}"
    print(f"\n{len(labels)} images, {ball}: clean {report.clean_accuracy:.2%}, certified {certified}.")
    print("Our times include certification and compilation. Neither side's include imports.\n")
    if len(adversarial) < len(labels):
        # Nearly all of the peer's time goes on the examples that it never breaks.
        robust, _ = results[flags.suites[0]]
        factor = max(robust.sum(), 1) / max(robust[shared].sum(), 1)
        print(
            f"The peer took {peer_seconds:.1f} s on the first {len(adversarial)} images, and the gap is on "
            f"those. Its time below is an estimate: all images hold {factor:.2f} times as many robust ones.\n"
        )
        peer_seconds *= factor
    rows = [["pyautoattack", f"{peer_robust.mean():.2%}", "", "", f"{peer_seconds:.1f}", ""]]
    for name, (robust, seconds) in results.items():
        gap, ratio = 100 * (robust[shared].mean() - peer_robust.mean()), peer_seconds / seconds
        missed = str(np.sum(robust[shared] & ~peer_robust))
        rows.append([name, f"{robust.mean():.2%}", f"{gap:+.2f}", missed, f"{seconds:.1f}", f"{ratio:.1f}×"])
    columns = ["Suite", "Robust", "Points above the peer", "Only the peer breaks", "Seconds", "Times sooner"]
    print(tabulate(rows, columns, "github", disable_numparse=True))


if __name__ == "__main__":
    main()
