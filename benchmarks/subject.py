"""The model, the images and the clock of a benchmark of attacks, and the flags that choose them."""

import argparse
import time
from collections.abc import Callable
from fractions import Fraction

import keras
import numpy as np
import torch

import roboc_keras as rk
from roboc_keras import threats
from roboc_keras.balls import Ball, named


def add_flags(parser: argparse.ArgumentParser, dataset: str, examples: int) -> None:
    parser.add_argument(
        "--model", help="a .keras file, a run or pretrained:NAME; by default, for Fashion-MNIST"
    )
    parser.add_argument("--dataset", default=dataset)
    parser.add_argument("--data_dir")
    parser.add_argument("--examples", type=int, default=examples)
    parser.add_argument("--skip", type=int, default=0, help="test images to pass over first")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--cpu_time", action="store_true", help="time the process, for a busy machine")


def add_threat_flags(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--norm", default=threats.DEFAULT_NORM)
    parser.add_argument("--epsilon", type=Fraction, help="such as 0.3 or 8/255; by default, the paper's")


def ball(flags: argparse.Namespace, images: np.ndarray) -> Ball:
    usual = threats.default_epsilon(flags.norm, images.shape[1:])
    return named(flags.norm, usual if flags.epsilon is None else float(flags.epsilon))


def classifier(flags: argparse.Namespace) -> keras.Model:
    """A new copy each time, with no compiled graphs."""
    name = flags.model or "pretrained:fashion_mnist"
    if name.startswith("pretrained:"):
        return rk.models.pretrained(name.removeprefix("pretrained:"))
    return rk.evaluation.load_classifier(name)


def examples(flags: argparse.Namespace) -> tuple[np.ndarray, np.ndarray]:
    test = rk.data.load(flags.dataset, data_dir=flags.data_dir, splits=("test",)).test
    chosen = slice(flags.skip, flags.skip + flags.examples)
    return rk.data.as_pixels(test.images[chosen]), test.labels[chosen]


def fair_clock(flags: argparse.Namespace) -> Callable[[], float]:
    """For processor time, PyTorch gets one thread: its idle ones spin, which would count against it."""
    if not flags.cpu_time:
        return time.perf_counter
    torch.set_num_threads(1)
    return time.process_time


def correct(model: keras.Model, images: np.ndarray, labels: np.ndarray) -> np.ndarray:
    return model.predict(images, verbose=0).argmax(axis=1) == labels


def accuracy(model: keras.Model, images: np.ndarray, labels: np.ndarray) -> float:
    return float(correct(model, images, labels).mean())
