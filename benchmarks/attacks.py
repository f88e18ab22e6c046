"""Each attack beside its fastest peer, on the same weights and images: accuracy under attack, and time.

python -m benchmarks.attacks --model=trades_mnist.keras --dataset=mnist --data_dir=mnist --examples=500
"""

import argparse
import dataclasses
import re
from collections.abc import Callable, Iterator
from functools import partial

import art.attacks.evasion
import art.estimators.classification
import foolbox
import keras
import numpy as np
import pyautoattack
import torch

from benchmarks import subject, timing
from benchmarks.peers import from_torch, to_torch, torch_twin
from roboc_keras import attacks
from roboc_keras.attacks.compiled import BATCH_SIZE
from roboc_keras.balls import L1, L2, Ball, Linf

Run = Callable[[np.ndarray, np.ndarray], np.ndarray]


@dataclasses.dataclass
class Peers:
    """Other libraries' attacks as functions from images and labels to adversarial images."""

    classifier: keras.Model
    seed: int = 0

    def __post_init__(self) -> None:
        self.twin = torch_twin(self.classifier)

    def foolbox(self, ball: Ball, attack: foolbox.Attack) -> dict[str, Run]:
        model = foolbox.PyTorchModel(self.twin, (0, 1))
        return {"foolbox": self._batched(lambda x, y: attack(model, x, y, epsilons=ball.epsilon)[1])}

    def autoattack(self, ball: Ball, stage: str, **changes: int) -> dict[str, Run]:
        """One stage of `standard`, with `changes` to its attributes."""
        suite = pyautoattack.AutoAttack(self.twin, norm=ball.name.title(), eps=ball.epsilon, seed=self.seed)
        attack = getattr(suite, stage)
        vars(attack).update(changes, targeted=stage == "fab")
        return {"pyautoattack": self._batched(attack.perturb)}

    def cleverhans(self, attack: attacks.Attack) -> dict[str, Run]:
        return {"cleverhans": lambda images, labels: attack(self.classifier, images, labels)}

    def art(self, attack: str, ball: Ball, **settings: float) -> dict[str, Run]:
        """An attack that keeps to `ball`, by its name in `art.attacks.evasion`."""
        height, width, channels = self.classifier.input_shape[1:]
        model = art.estimators.classification.PyTorchClassifier(
            self.twin,
            torch.nn.CrossEntropyLoss(),
            (channels, height, width),
            self.classifier.output_shape[-1],
            clip_values=(0, 1),
        )
        norm = {"linf": np.inf, "l2": 2, "l1": 1}[ball.name]
        kind = getattr(art.attacks.evasion, attack)
        made = kind(model, norm=norm, eps=ball.epsilon, batch_size=BATCH_SIZE, **settings)
        return {"ART": self._batched(lambda x, y: torch.tensor(made.generate(x.numpy(), y.numpy())))}

    def _batched(self, attack: Callable[[torch.Tensor, torch.Tensor], torch.Tensor]) -> Run:
        def run(images: np.ndarray, labels: np.ndarray) -> np.ndarray:
            torch.manual_seed(self.seed)
            batches = zip(
                to_torch(images).split(BATCH_SIZE), torch.tensor(labels).split(BATCH_SIZE), strict=True
            )
            return np.concatenate([from_torch(attack(x, y)) for x, y in batches])

        return run


def pairings(
    peers: Peers, linf: Ball, l2: Ball, l1: Ball, budget: float = 1.0
) -> Iterator[tuple[attacks.Attack, dict[str, Run]]]:
    """Our attacks, each with its peers at the same number of steps. `budget` scales the long attacks."""
    theirs = foolbox.attacks
    rivals = peers.foolbox(linf, theirs.FGSM()) | peers.cleverhans(attacks.CleverhansFGM(linf))
    yield attacks.FGSM(linf), rivals | peers.art("FastGradientMethod", linf)
    for ball, peer, steps, step in ((linf, theirs.LinfPGD, 40, 1 / 30), (l2, theirs.L2PGD, 50, 0.1)):
        rivals = peers.foolbox(ball, peer(steps=steps, rel_stepsize=step))
        rivals |= peers.cleverhans(attacks.CleverhansPGD(ball, steps, step * ball.epsilon))
        schedule = {"max_iter": steps, "eps_step": step * ball.epsilon}
        rivals |= peers.art("ProjectedGradientDescent", ball, **schedule, verbose=False)
        yield attacks.PGD(ball, steps, step * ball.epsilon if ball is linf else None), rivals
    yield (
        attacks.DensePGD(l2, 50, 0.1 * l2.epsilon),
        peers.foolbox(l2, theirs.L2PGD(steps=50, rel_stepsize=0.1)),
    )
    yield attacks.DensePGD(l1), peers.foolbox(l1, theirs.L1PGD(steps=50, rel_stepsize=0.05))
    yield attacks.SLIDE(l1), peers.foolbox(l1, theirs.SparseL1DescentAttack(steps=50, rel_stepsize=0.05))
    steps, queries = round(100 * budget), round(5000 * budget)
    for ball, peer in ((linf, theirs.LinfDeepFoolAttack), (l2, theirs.L2DeepFoolAttack)):
        yield attacks.DeepFool(ball, steps // 2), peers.foolbox(ball, peer(steps=steps // 2))
    yield (
        attacks.CarliniWagner(l2, 10 * steps),
        peers.foolbox(l2, theirs.L2CarliniWagnerAttack(steps=10 * steps)),
    )
    for ball in (linf, l2, l1):
        restarts, targets = (5, 5) if ball is l1 else (1, 9)
        yield attacks.APGD(ball, steps, restarts=restarts), peers.autoattack(ball, "apgd", **_steps(steps))
        yield (
            attacks.APGD(ball, steps, "dlr", targets),
            peers.autoattack(ball, "apgd_targeted", **_steps(steps)),
        )
        yield attacks.FAB(ball, steps), peers.autoattack(ball, "fab", n_iter=steps)
        yield attacks.Square(ball, queries), peers.autoattack(ball, "square", n_queries=queries)


def _steps(steps: int) -> dict[str, int]:
    """pyautoattack derives APGD's schedule from its steps only when it is constructed."""
    shares = {"n_iter": 100, "n_iter_orig": 100, "n_iter_2": 22, "n_iter_min": 6, "size_decr": 3}
    return {name: max(steps * share // 100, 1) for name, share in shares.items()}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    subject.add_flags(parser, "fashion_mnist_sample", 128)
    parser.add_argument("--epsilons", type=float, nargs=3, default=(0.3, 2, 10), metavar=("LINF", "L2", "L1"))
    parser.add_argument("--only", default="", help="a regular expression on rows such as 'linf apgd-t'")
    parser.add_argument(
        "--budget", type=float, default=0.2, help="scales the long attacks' steps and queries"
    )
    flags = parser.parse_args()

    classifier, clock = subject.classifier(flags), subject.fair_clock(flags)
    images, labels = subject.examples(flags)
    balls = [ball(epsilon) for ball, epsilon in zip((Linf, L2, L1), flags.epsilons, strict=True)]

    def measured(run: Run) -> tuple[float, float]:
        started = clock()
        adversarial = run(images, labels)
        seconds = clock() - started
        if seconds < 1:  # Much of so short a run is oneDNN building kernels for a new batch size.
            seconds = min(timing.seconds(partial(run, images, labels), clock) for _ in range(2))
        return seconds, 100 * subject.accuracy(classifier, adversarial, labels)

    print(f"{len(images)} images, clean accuracy {subject.accuracy(classifier, images, labels):.1%}.")
    print("Times in TensorFlow leave out compiling, which is paid once. The last column gives ours.\n")
    timing.header("Accuracy: ours", "Strongest peer", "Compiling")
    for attack, rivals in pairings(Peers(classifier, flags.seed), *balls, flags.budget):
        if not re.search(flags.only, job := f"{attack.ball.name} {attack.name}"):
            continue
        warm_up = partial(_briefly(attack), classifier, images[:2], labels[:2])
        compiling = timing.seconds(warm_up, clock) - timing.seconds(warm_up, clock)
        if "cleverhans" in rivals:
            rivals["cleverhans"](images[:2], labels[:2])
        results = {timing.OURS: partial(attack, classifier, seed=flags.seed), **rivals}
        times, scores = zip(*map(measured, results.values()), strict=True)
        cells = f"{scores[0]:.1f}", f"{min(scores[1:]):.1f}", f"{max(compiling, 0):.1f} s"
        timing.row(job, dict(zip(results, times, strict=True)), *cells)


def _briefly(attack: attacks.Attack) -> attacks.Attack:
    """The same compiled graphs, at next to no work."""
    return dataclasses.replace(attack, **{"queries" if isinstance(attack, attacks.Square) else "steps": 1})


if __name__ == "__main__":
    main()
