"""How far apart the centres lie when classes outnumber features, and how long they take to build."""

import time

import numpy as np

from roboc_keras import centers

SIZES = [(64, 100), (64, 1000), (200, 1000), (512, 1000), (768, 1000), (128, 3000), (256, 10_000)]


def largest_cosine(matrix: np.ndarray) -> float:
    matrix = matrix.astype(np.float32)
    return max(
        float(np.abs(np.triu(matrix[:, start : start + 1000].T @ matrix[:, start:], 1)).max())
        for start in range(0, matrix.shape[1], 1000)
    )


def main() -> None:
    print("| Features | Classes | Largest cosine | Welch bound | Random signs | Random / ours | Build (ms) |")
    print("|---|---|---|---|---|---|---|")
    for width, classes in SIZES:
        start = time.perf_counter()
        matrix = centers.orthogonal(width, classes)
        milliseconds = 1000 * (time.perf_counter() - start)
        ours = largest_cosine(matrix)
        signs = largest_cosine(np.random.default_rng(0).choice([-1, 1], matrix.shape) / np.sqrt(width))
        print(
            f"| {width} | {classes:,} | {ours:.4f} | {centers.welch_bound(width, classes):.4f} "
            f"| {signs:.3f} | {signs / ours:.1f} | {milliseconds:.0f} |"
        )


if __name__ == "__main__":
    main()
