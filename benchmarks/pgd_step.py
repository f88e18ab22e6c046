"""One PGD step, beside PyTorch loops and cleverhans on the same network: `python -m benchmarks.pgd_step`."""

import argparse
import math
import time
from collections.abc import Callable

from roboc_cli.startup import load_tensorflow

load_tensorflow()

import keras  # noqa: E402
import numpy as np  # noqa: E402
import tensorflow as tf  # noqa: E402
import torch  # noqa: E402
from cleverhans.tf2.attacks.projected_gradient_descent import projected_gradient_descent  # noqa: E402

from benchmarks.peers import from_torch, to_torch  # noqa: E402
from benchmarks.torch_graph import TorchGraph  # noqa: E402
from roboc_keras import attacks, balls, forward, graph, models  # noqa: E402

EPSILON, STEP_SIZE = 8 / 255, 2 / 255
NETWORKS = {"small_cnn": (28, 28, 1), "resnet32": (32, 32, 3)}

Attack = Callable[[np.ndarray, np.ndarray], np.ndarray]


def ours(model: keras.Model, steps: int, dtype: str) -> Attack:
    """The trainer's inner attack. The weights are live, and the batch size is free."""
    attack = attacks.PGD(balls.Linf(EPSILON), steps=steps, step_size=STEP_SIZE, random_start=False)

    signature = [tf.TensorSpec(model.input_shape), tf.TensorSpec([None], tf.int64)]

    @tf.function(input_signature=signature, autograph=False)
    def run(images, labels):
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
        compiled, tf.constant(images), EPSILON, STEP_SIZE, steps, np.inf, y=labels, **settings
    ).numpy()


def pytorch(model: keras.Model, steps: int, tuned: bool, dtype: torch.dtype = torch.float32) -> Attack:
    network = TorchGraph(model, tuned=tuned).to(dtype)

    def run(images, labels):
        clean = candidate = to_torch(images)
        for _ in range(steps):
            candidate = candidate.detach().requires_grad_()
            logits = network(candidate.to(dtype)).float()
            torch.nn.functional.cross_entropy(logits, torch.from_numpy(labels), reduction="sum").backward()
            moved = candidate.detach() + STEP_SIZE * candidate.grad.sign()
            candidate = moved.clamp(clean - EPSILON, clean + EPSILON).clamp(0, 1)
        return from_torch(candidate)

    return run


def operations_per_image(model: keras.Model) -> int:
    """Multiplications and additions in the kernels, forward and back to the input."""
    weighted = [call for call in graph.calls(model) if hasattr(call.layer, "kernel")]
    return 4 * sum(
        math.prod(call.layer.kernel.shape) * math.prod(call.node.outputs[0].shape[1:-1]) for call in weighted
    )


def compare(name: str, batch_size: int, steps: int, repeats: int, clock: Callable[[], float]) -> None:
    keras.utils.set_random_seed(0)
    model = getattr(models, name)(NETWORKS[name])
    rng = np.random.default_rng(0)
    images = rng.uniform(size=(batch_size, *NETWORKS[name])).astype("float32")
    labels = rng.integers(10, size=batch_size)
    contenders = {
        "roboc_keras, float32": ours(model, steps, "float32"),
        "roboc_keras, bfloat16": ours(model, steps, "bfloat16"),
        "PyTorch, untuned": pytorch(model, steps, tuned=False),
        "PyTorch, tuned, float32": pytorch(model, steps, tuned=True),
        "PyTorch, tuned, bfloat16": pytorch(model, steps, tuned=True, dtype=torch.bfloat16),
        "cleverhans, compiled model": cleverhans(model, steps),
    }
    # This also compiles and warms up. Equal pixels show that all of them do the same job.
    results = {label: attack(images, labels) for label, attack in contenders.items()}
    seconds = dict.fromkeys(contenders, math.inf)
    for _ in range(repeats):
        for label, attack in contenders.items():
            start = clock()
            attack(images, labels)
            seconds[label] = min(seconds[label], (clock() - start) / steps)
    single, half = list(seconds.values())[:2]
    for label, step in seconds.items():
        rate = batch_size * operations_per_image(model) / step / 1e9
        same = np.isclose(results[label], results["PyTorch, untuned"], atol=1e-5).mean()
        ratios = f"{step / single:.2f} | {step / half:.2f}"
        print(f"| {name} | {label} | {step * 1e3:.1f} | {rate:.0f} | {ratios} | {same:.1%} |", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--networks", nargs="+", choices=list(NETWORKS), default=list(NETWORKS))
    parser.add_argument("--batch_size", type=int, default=128)
    parser.add_argument("--steps", type=int, default=5)
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--one_core", action="store_true", help="one thread, timed by processor time")
    options = parser.parse_args()
    if options.one_core:
        torch.set_num_threads(1)
        tf.config.threading.set_intra_op_parallelism_threads(1)
        tf.config.threading.set_inter_op_parallelism_threads(1)
    print("| Network | Loop | ms a step | GFLOP/s | ÷ ours, float32 | ÷ ours, bfloat16 | Pixels as untuned |")
    print("|---|---|---|---|---|---|---|")
    clock = time.process_time if options.one_core else time.perf_counter
    for name in options.networks:
        compare(name, options.batch_size, options.steps, options.repeats, clock)


if __name__ == "__main__":
    main()
