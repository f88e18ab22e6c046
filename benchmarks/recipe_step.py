"""A step of the default colour recipe, beside a tuned PyTorch loop of the same recipe."""

import argparse
from functools import partial

import keras
import numpy as np
import torch
from torch.nn import functional

import roboc_keras as rk
from benchmarks import networks, timing
from benchmarks.peers import TorchCopy, to_torch
from roboc_keras.runs import hardware
from roboc_keras.training import muon


class TorchRecipe:
    """Channels-last, our precision, no weight gradients in the attack, and fused Adam.

    It is spared augmentation, which ours does within the step.
    """

    def __init__(self, model: keras.Model, settings: rk.recipes.Settings) -> None:
        self.settings, self.centers = settings, torch.tensor(model.layers[-1].kernel.numpy())
        self.encoder = TorchCopy(rk.encoder(model)).channels_last()
        self.kernels = [weight for weight in self.encoder.parameters() if weight.ndim == 4]
        self.velocities = [torch.zeros_like(kernel) for kernel in self.kernels]
        others = [weight for weight in self.encoder.parameters() if weight.ndim != 4]
        self.adam = torch.optim.Adam(others, settings.learning_rate / 10, fused=True)
        self.bfloat16 = hardware.fastest_precision() == "bfloat16"

    def step(self, images: np.ndarray, labels: np.ndarray) -> None:
        clean, targets, epsilon = to_torch(images), torch.tensor(labels), self.settings.epsilon
        noisy = (clean + self.settings.noise * epsilon * (2 * torch.rand_like(clean) - 1)).clamp(0, 1)
        self.encoder.eval()
        (gradient,) = torch.autograd.grad(self._loss(noisy.requires_grad_(), targets), noisy)
        self.encoder.train().zero_grad()
        self._loss((noisy.detach() + epsilon * gradient.sign()).clamp(0, 1), targets).backward()
        self.adam.step()
        self._muon_step()

    def _loss(self, images: torch.Tensor, labels: torch.Tensor) -> torch.Tensor:
        with torch.autocast("cpu", enabled=self.bfloat16):
            features = self.encoder(images).float()
        gap = self.settings.scale**2
        entropy = functional.cross_entropy(features @ self.centers * (6 / gap), labels)
        weight = self.settings.cross_entropy_weight * gap / len(self.centers)
        return functional.mse_loss(features, self.centers.T[labels]) + weight * entropy

    @torch.no_grad()
    def _muon_step(self) -> None:
        rate, (a, b, c) = self.settings.learning_rate, muon.QUINTIC
        for kernel, velocity in zip(self.kernels, self.velocities, strict=True):
            velocity.mul_(0.9).add_(kernel.grad)
            x = kernel.grad.add(velocity, alpha=0.9).flatten(1)
            x = functional.normalize(x, dim=(0, 1)).to(torch.bfloat16 if self.bfloat16 else torch.float32)
            for _ in range(muon.ITERATIONS):
                gram = x @ x.T
                x = torch.addmm(x, torch.addmm(gram, gram, gram, beta=b, alpha=c), x, beta=a)
            kernel.mul_(1 - rate * self.settings.weight_decay).sub_(x.view(kernel.shape), alpha=rate)


def compare(side: int, images: int) -> None:
    shape = (side, side, 3)
    settings = rk.recipes.resolve({"dataset": "random"}, shape, rk.recipes.Facts(images=images))
    model = rk.models.wide_cnn(shape, width=settings.width, pooling=settings.pooling)
    batch = networks.random_batch(model, settings.batch_size)
    trainer = rk.recipes.build_trainer(settings, model, 1000, hardware.fastest_precision())
    jobs = {
        "tuned PyTorch": partial(TorchRecipe(model, settings).step, *batch),
        timing.OURS: partial(trainer.train_on_batch, *batch),
    }
    job = f"{side} px, width {settings.width}, batch {settings.batch_size}"
    timing.row(job, timing.race(jobs, at_least=5))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    default = ["32:48000", "32:3000", "224:3000"]
    parser.add_argument("--cases", nargs="*", default=default, metavar="SIDE:TRAINING_IMAGES")
    timing.header()
    for case in parser.parse_args().cases:
        compare(*map(int, case.split(":")))


if __name__ == "__main__":
    main()
