"""A step of PGD adversarial training, and the time to a given robust accuracy, beside tuned PyTorch."""

import argparse
import itertools
import tempfile
import time
from collections.abc import Callable
from functools import partial
from typing import Any

import keras
import numpy as np
import torch

import roboc_keras as rk
from benchmarks import networks, pgd_step, timing
from benchmarks.peers import TorchCopy, to_torch, torch_pgd
from roboc_keras.layers import NamedDense
from roboc_keras.runs import hardware

STEPS = 7


class TorchTrainer:
    """PGD training at its best: channels-last, our precision, and no weight gradients in attacks."""

    def __init__(self, model: keras.Model) -> None:
        self.network = TorchCopy(model).channels_last()
        self.optimizer = torch.optim.AdamW(self.network.parameters(), weight_decay=0.02, fused=True)
        self.bfloat16 = hardware.fastest_precision() == "bfloat16"

    def step(self, images: np.ndarray, labels: np.ndarray, epsilon: float, rate: float = 1e-3) -> None:
        clean, targets = to_torch(images), torch.tensor(labels)
        start = (clean + epsilon * (2 * torch.rand_like(clean) - 1)).clamp(0, 1)
        with torch.autocast("cpu", enabled=self.bfloat16):
            attacked = torch_pgd(self.network.eval(), clean, targets, start, epsilon, STEPS)
            loss = torch.nn.functional.cross_entropy(self.network.train()(attacked), targets)
        self.optimizer.param_groups[0]["lr"] = rate
        self.optimizer.zero_grad()
        loss.backward()
        self.optimizer.step()


def our_step(model: keras.Model, images: np.ndarray, labels: np.ndarray) -> Callable[[], object]:
    attack = rk.attacks.PGD(rk.Linf(pgd_step.EPSILON), STEPS, pgd_step.EPSILON / 4)
    trainer = rk.AdversarialTrainer(
        model, rk.objectives.CrossEntropy(), attack, precision=hardware.fastest_precision()
    )
    trainer.compile(rk.training.FusedAdamW(1e-3))
    return partial(trainer.train_on_batch, images, labels)


def cleverhans_step(model: keras.Model, images: np.ndarray, labels: np.ndarray) -> Callable[[], object]:
    attack = pgd_step.cleverhans(model, STEPS)
    model.compile("adamw", keras.losses.SparseCategoricalCrossentropy(from_logits=True))
    return lambda: model.train_on_batch(attack(images, labels), labels)


def compare_step(name: str, batch_size: int) -> None:
    model = networks.built(name)
    batch = networks.random_batch(model, batch_size)
    jobs = {
        "tuned PyTorch": partial(TorchTrainer(model).step, *batch, pgd_step.EPSILON),
        timing.OURS: our_step(model, *batch),
        "cleverhans": cleverhans_step(networks.built(name), *batch),
    }
    timing.row(f"PGD{STEPS} training step, {name}, batch {batch_size}", timing.race(jobs, at_least=2))


def compare_adamw() -> None:
    """The whole of a cheap training step, of which the optimizer is a large part."""
    jobs = {}
    for name, kind in {timing.OURS: rk.training.FusedAdamW, "Keras's AdamW": keras.optimizers.AdamW}.items():
        model = networks.built("shipped")
        trainer = rk.AdversarialTrainer(model, rk.objectives.Compactness(), rk.attacks.FGSM(rk.Linf(0.3)))
        trainer.compile(kind())
        jobs[name] = partial(trainer.train_on_batch, *networks.random_batch(model, 128))
    timing.row("FGSM training step with FusedAdamW, shipped, batch 128", timing.race(jobs, at_least=2))


def compare_time_to_accuracy(choices: dict[str, Any], allowance: float, examples: int) -> None:
    """Train our default briefly, and give the peer `allowance` times as long.

    On small grey images it gets our network and schedules. On others it gets ResNet32, the usual choice.
    """
    with tempfile.TemporaryDirectory() as folder:
        run = rk.runs.Run(choices, folder)
        started = time.perf_counter()
        ours = run.train()
        seconds = time.perf_counter() - started

    images, head = run.images, NamedDense(run.dataset.classes)
    if run.settings.model == "strided_cnn":
        recipe, theirs = run.settings, rk.models.strided_cnn(images.shape[1:], head=head)
    else:
        recipe, theirs = rk.recipes.named.RESNET, rk.models.resnet32(images.shape[1:], head=head, relu=True)
    peer, started = TorchTrainer(theirs), time.perf_counter()
    for batch in itertools.cycle(
        np.array_split(np.random.default_rng(0).permutation(len(images)), run.schedule.steps_per_epoch)
    ):
        if (done := (time.perf_counter() - started) / (allowance * seconds)) >= 1:
            break
        epsilon = run.settings.epsilon * min(done / recipe.ramp, 1) ** 2
        rate = recipe.learning_rate * min(50 * done, 1, 2 * (1 - done))
        peer.step(rk.data.as_pixels(images[batch]), images.labels[batch], epsilon, rate)
    peer.network.copy_into(theirs)

    held_out = images.validation
    print("\n| Training | Time | Clean | Robust |\n|---|---|---|---|")
    for name, model, took in (("Ours", ours, seconds), ("Tuned PyTorch", theirs, allowance * seconds)):
        report = rk.evaluate(model, held_out.images[:examples], held_out.labels[:examples], run.settings.ball)
        print(f"| {name} | {took:.0f} s | {report.clean_accuracy:.1%} | {report.robust_accuracy:.1%} |")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    default = ["small_cnn:128", "resnet32:128", "vgg:32"]
    parser.add_argument("--cases", nargs="*", default=default, metavar="NETWORK:BATCH")
    parser.add_argument("--dataset", default="fashion_mnist")
    parser.add_argument("--data_dir")
    parser.add_argument("--epochs", type=int, default=2)
    parser.add_argument("--minutes", type=float, help="of our training, in place of --epochs")
    parser.add_argument("--allowance", type=float, default=3.0, help="the peer's time, as a multiple of ours")
    parser.add_argument("--examples", type=int, default=500, help="validation images to score")
    options = parser.parse_args()
    timing.header()
    compare_adamw()
    for name, batch_size in (case.split(":") for case in options.cases):
        compare_step(name, int(batch_size))
    length = {"minutes": options.minutes} if options.minutes else {"epochs": options.epochs}
    choices = {"dataset": options.dataset, "data_dir": options.data_dir, **length}
    compare_time_to_accuracy(choices, options.allowance, options.examples)


if __name__ == "__main__":
    main()
