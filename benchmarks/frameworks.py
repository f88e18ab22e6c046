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
from roboc_keras.network import graph


def jax_twin(model: keras.Model) -> Callable[[Any], Any]:
    """A convolutional network as a compiled JAX function."""
    steps = [(_in_jax(call.layer), call.inputs) for call in graph.calls(model)]

    def logits(x: Any) -> Any:
        values = [x]
        for step, inputs in steps:
            values.append(step(*(values[number] for number in inputs)))
        return values[-1]

    return jax.jit(logits)


def _in_jax(layer: keras.Layer) -> Callable[..., Any]:
    kind = getattr(layer, "activation", keras.activations.linear).__name__
    activation = {"linear": lambda x: x, "relu": jax.nn.relu, "silu": jax.nn.silu}[kind]
    bias = 0 if getattr(layer, "bias", None) is None else layer.bias.numpy()
    match layer, layer.get_weights():
        case layers.Conv2D(), [kernel, *_]:
            options = {"padding": layer.padding, "dimension_numbers": ("NHWC", "HWIO", "NHWC")}
            return lambda x: activation(
                jax.lax.conv_general_dilated(x, kernel, layer.strides, **options) + bias
            )
        case layers.Dense() | rk.OrthogonalDense(), _:
            matrix = keras.ops.convert_to_numpy(layer.kernel)
            return lambda x: activation(x @ matrix + bias)
        case layers.BatchNormalization(), [scale, offset, mean, variance]:
            return lambda x: (x - mean) * (scale / np.sqrt(variance + layer.epsilon)) + offset
        case layers.Rescaling(), _:
            return lambda x: x * np.float32(layer.scale) + np.float32(layer.offset)
        case layers.ZeroPadding2D(), _:
            return lambda x: jax.numpy.pad(x, [(0, 0), *layer.padding, (0, 0)])
        case layers.Add(), _:
            return lambda *terms: sum(terms)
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
    subject.add_threat_flags(parser)
    parser.add_argument("--frameworks", nargs="+", choices=PORTS, default=["keras", "torch"])
    parser.add_argument("--no_peer", action="store_true", help="leave out pyautoattack")
    parser.add_argument("--peer_batch_size", type=int, default=250, help="250 is pyautoattack's default")
    flags = parser.parse_args()

    images, labels = subject.examples(flags)
    ball, clock = subject.ball(flags, images), subject.fair_clock(flags)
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
