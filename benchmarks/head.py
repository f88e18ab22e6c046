"""The time to build orthogonal centres, beside SciPy's Hadamard matrix and two orthogonal initialisers."""

from functools import partial

import keras
import scipy.linalg
import torch

from benchmarks import timing
from roboc_keras import centers


def compare(width: int, classes: int) -> None:
    jobs = {
        timing.OURS: partial(centers.orthogonal, width, classes),
        "`keras.initializers.Orthogonal`": partial(keras.initializers.Orthogonal(), (width, classes)),
        "`torch.nn.init.orthogonal_`": lambda: torch.nn.init.orthogonal_(torch.empty(width, classes)),
    }
    if width.bit_count() == 1:
        jobs["`scipy.linalg.hadamard`"] = lambda: scipy.linalg.hadamard(width)[:, :classes] / width**0.5
    timing.row(f"{classes:,} centres on {width:,} features", timing.race(jobs, at_least=0.3))


if __name__ == "__main__":
    timing.header()
    for size in ((256, 10), (768, 100), (2048, 1000)):
        compare(*size)
