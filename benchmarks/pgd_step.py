"""One PGD step (forward, and the gradient to the input), beside PyTorch loops and cleverhans."""

import argparse
import math
from collections.abc import Callable
from functools import partial

import keras
import numpy as np
import tensorflow as tf
import torch
from cleverhans.tf2.attacks.projected_gradient_descent import projected_gradient_descent

from benchmarks import networks, timing
from benchmarks.peers import TorchCopy, from_torch, to_torch, torch_pgd, torch_twin
from roboc_keras import attacks, balls, forward
from roboc_keras.network import graph

EPSILON = 8 / 255
DTYPES = ("float32", "bfloat16") if forward.precision.bfloat16_is_faster() else ("float32",)

Attack = Callable[[np.ndarray, np.ndarray], np.ndarray]


def ours(model: keras.Model, steps: int, dtype: str) -> Attack:
    """The trainer's inner attack. The weights are live, and the batch size is free."""
    attack = attacks.PGD(balls.Linf(EPSILON), steps=steps, step_size=EPSILON / 4, random_start=False)
    signature = [tf.TensorSpec(model.input_shape), tf.TensorSpec([None], tf.int64)]

    @tf.function(input_signature=signature, autograph=False)
    def run(images: tf.Tensor, labels: tf.Tensor) -> tf.Tensor:
        logits = forward.logits(model, dtype=dtype)
        return attack.maximise(
            lambda x: tf.nn.sparse_softmax_cross_entropy_with_logits(labels, logits(x)),
            images,
            seed=tf.zeros([2], tf.int32),
        )

    return lambda images, labels: run(images, labels).numpy()


def cleverhans(model: keras.Model, steps: int) -> Attack:
    compiled = tf.function(model)
    settings = {"clip_min": 0.0, "clip_max": 1.0, "rand_init": False, "sanity_checks": False}
    return lambda images, labels: projected_gradient_descent(
        compiled, tf.constant(images), EPSILON, EPSILON / 4, steps, np.inf, y=labels, **settings
    ).numpy()


def pytorch(network: torch.nn.Module, steps: int, tuned: bool) -> Attack:
    def run(images: np.ndarray, labels: np.ndarray) -> np.ndarray:
        clean = to_torch(images)
        return from_torch(torch_pgd(network, clean, torch.tensor(labels), clean, EPSILON, steps, tuned=tuned))

    return run


def operations_per_image(model: keras.Model) -> int:
    """Multiplications and additions in the kernels, forward and back to the input."""
    weighted = [call for call in graph.calls(model) if hasattr(call.layer, "kernel")]
    return 4 * sum(
        math.prod(call.layer.kernel.shape) * math.prod(call.output_shape[:-1]) for call in weighted
    )


def peak(dtype: str, side: int = 2048) -> float:
    """Operations a second in a large matrix product, by the faster of the two frameworks."""
    first, second = tf.ones((side, side), dtype), torch.ones((side, side), dtype=getattr(torch, dtype))
    times = timing.race({"tf": lambda: (first @ first).numpy(), "torch": lambda: second @ second}, rounds=5)
    return 2 * side**3 / min(times.values())


def compare(name: str, batch_size: int, steps: int, peaks: dict[str, float]) -> None:
    model = networks.built(name)
    batch = networks.random_batch(model, batch_size)
    contenders = {"untuned": pytorch(TorchCopy(model), steps, False), "cleverhans": cleverhans(model, steps)}
    for dtype in DTYPES:
        contenders[dtype] = ours(model, steps, dtype)
        contenders[f"tuned {dtype}"] = pytorch(torch_twin(model).to(getattr(torch, dtype)), steps, True)
    same = np.isclose(contenders["float32"](*batch), contenders["untuned"](*batch), atol=1e-5).mean()
    if same < 0.8:
        raise AssertionError(f"Only {same:.0%} of our pixels equal PyTorch's, so the jobs differ.")
    times = timing.race({label: partial(attack, *batch) for label, attack in contenders.items()}, at_least=2)
    for dtype in DTYPES:
        step = times[dtype] / steps
        rate = batch_size * operations_per_image(model) / step
        peers = {"tuned PyTorch": times[f"tuned {dtype}"] / steps, "cleverhans": times["cleverhans"] / steps}
        timing.row(
            f"{name}, batch {batch_size}, {dtype}",
            {timing.OURS: step, **peers},
            *(f"{times[peer] / times[dtype]:.2f}×" for peer in ("untuned", "cleverhans")),
            f"{rate / peaks[dtype]:.0%}",
        )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    default = ["small_cnn:8", "small_cnn:128", "resnet32:8", "resnet32:128", "resnet32_relu:128", "vgg:32"]
    parser.add_argument("--cases", nargs="+", default=default, metavar="NETWORK:BATCH")
    parser.add_argument("--steps", type=int, default=4)
    options = parser.parse_args()
    peaks = {dtype: peak(dtype) for dtype in DTYPES}
    print(
        "Peak: " + ", ".join(f"{rate / 1e9:.0f} GFLOP/s in {dtype}" for dtype, rate in peaks.items()) + ".\n"
    )
    timing.header("To untuned PyTorch", "To cleverhans", "Of peak")
    for name, batch_size in (case.split(":") for case in options.cases):
        compare(name, int(batch_size), options.steps, peaks)


if __name__ == "__main__":
    main()
