"""The default suite on one network in Keras, PyTorch and JAX, and pyautoattack on that same PyTorch module.

python -m benchmarks.frameworks --model=trades_mnist.keras --dataset=mnist --examples=1000
"""

import argparse
from collections.abc import Callable
from typing import Any

import jax
import keras
import numpy as np
from keras import layers

import roboc_keras as rk
from benchmarks import subject, suites
from benchmarks.peers import torch_twin
from roboc_keras.balls import named
from roboc_keras.network import graph


def jax_twin(model: keras.Model) -> Callable[[Any], Any]:
    """A chain of convolutions, max pooling and dense layers as a compiled JAX function."""
    steps = [_in_jax(call.layer) for call in graph.calls(model)]

    def logits(x: Any) -> Any:
        for step in steps:
            x = step(x)
        return x

    return jax.jit(logits)


def _in_jax(layer: keras.Layer) -> Callable[[Any], Any]:
    kind = getattr(layer, "activation", keras.activations.linear).__name__
    activation = {"linear": lambda x: x, "relu": jax.nn.relu}[kind]
    match layer, layer.get_weights():
        case layers.Conv2D(), [kernel, bias]:
            options = {"padding": layer.padding, "dimension_numbers": ("NHWC", "HWIO", "NHWC")}
            return lambda x: activation(
                jax.lax.conv_general_dilated(x, kernel, layer.strides, **options) + bias
            )
        case layers.Dense(), [kernel, bias]:
            return lambda x: activation(x @ kernel + bias)
        case layers.MaxPooling2D(), _:
            window = (1, *layer.pool_size, 1), (1, *layer.strides, 1), layer.padding
            return lambda x: jax.lax.reduce_window(x, -np.inf, jax.lax.max, *window)
        case layers.Flatten(), _:
            return lambda x: x.reshape(len(x), -1)
        case layers.Activation() | layers.Dropout(), _:
            return activation
    raise ValueError(f"There is no JAX twin for the layer {layer.name!r} ({type(layer).__name__}).")


PORTS = {"keras": lambda model: model, "torch": torch_twin, "jax": jax_twin}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    subject.add_flags(parser, "mnist", 1000)
    parser.add_argument("--norm", default="linf")
    parser.add_argument("--epsilon", type=float, default=0.3)
    parser.add_argument("--frameworks", nargs="+", choices=PORTS, default=["keras", "torch"])
    parser.add_argument("--no_peer", action="store_true", help="leave out pyautoattack")
    parser.add_argument("--peer_batch_size", type=int, default=250, help="250 is pyautoattack's default")
    flags = parser.parse_args()

    images, labels = subject.examples(flags)
    ball, clock = named(flags.norm, flags.epsilon), subject.fair_clock(flags)
    print(f"{len(labels)} images, {ball}. Our times include compilation. Neither side's include imports.\n")
    print("| Run | Robust accuracy | Seconds |\n|---|---|---|")

    seconds = {}

    def timed(name: str, attack: Callable[[], np.ndarray]) -> None:
        """Every result is scored by the Keras model."""
        started = clock()
        adversarial = attack()
        seconds[name] = clock() - started
        accuracy = subject.accuracy(subject.classifier(flags), adversarial, labels)
        print(f"| {name} | {accuracy:.2%} | {seconds[name]:.1f} |", flush=True)

    for name in flags.frameworks:
        model = PORTS[name](subject.classifier(flags))
        timed(name, lambda model=model: rk.evaluate(model, images, labels, ball, seed=flags.seed).adversarial)
    if not flags.no_peer:
        classifier = subject.classifier(flags)
        timed("pyautoattack", lambda: suites.peer(classifier, images, labels, ball, flags))
        if "torch" in seconds:
            print(f"\nOn PyTorch, ours is {seconds['pyautoattack'] / seconds['torch']:.1f}× sooner.")


if __name__ == "__main__":
    main()
