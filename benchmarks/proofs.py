"""Questions with known answers, decided by us and by other verifiers, in one run.

python -m benchmarks.proofs --questions=FOLDER --data_dir=MNIST_FOLDER --peers marabou milp

The folder holds `.keras` models and `instances.csv`, with the columns model, test_index, label, epsilon
(Linf) and truth ("robust" or "broken"). Marabou needs `pip install maraboupy`.
"""

import argparse
import csv
import functools
import importlib
import time
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import keras
import numpy as np
import tensorflow as tf
from tabulate import tabulate

import roboc_keras as rk
from benchmarks import verifiers
from roboc_keras.bounds import parallel


class Question(NamedTuple):
    model: keras.Model
    image: np.ndarray
    label: int
    epsilon: float
    truth: str


def read(folder: Path, data_dir: str) -> list[Question]:
    images = rk.data.load("mnist", data_dir=data_dir).test.images
    model = functools.cache(lambda name: keras.saving.load_model(folder / name))
    rows = csv.DictReader((folder / "instances.csv").read_text().splitlines())
    return [
        Question(
            model(row["model"]),
            rk.data.as_pixels(images[int(row["test_index"])]),
            int(row["label"]),
            float(row["epsilon"]),
            row["truth"],
        )
        for row in rows
    ]


def by_evaluation(questions: list[Question], seconds: float) -> list[str]:
    """As a user would: one whole evaluation, with its attacks, for each model and ε."""
    answers = np.empty(len(questions), object)
    for model, epsilon in dict.fromkeys((q.model, q.epsilon) for q in questions):
        rows = [i for i, q in enumerate(questions) if q.model is model and q.epsilon == epsilon]
        images, labels = np.stack([questions[i].image for i in rows]), [questions[i].label for i in rows]
        verdicts = rk.evaluate(model, images, labels, rk.Linf(epsilon), prove=seconds).verdicts
        answers[rows] = [
            {"proved": "robust", "wrong": "broken"}.get(verdict, verdict) for verdict in verdicts
        ]
    return answers.tolist()


def by_branching(questions: list[Question], seconds: float) -> list[str]:
    """As the peers do it: with no attack first."""
    models = {q.model: np.stack([q.image] * 2) for q in questions}
    checkers = {model: rk.bounds.Verifier(model, images) for model, images in models.items()}

    def answer(q: Question) -> str:
        proved, image = checkers[q.model].decide(q.image, q.label, rk.Linf(q.epsilon), seconds)
        return "robust" if proved else "open" if image is q.image else "broken"

    return list(parallel.each(answer, questions, len(questions)))


def by_peer(verifier: verifiers.Verifier, questions: list[Question], seconds: float) -> list[str]:
    """One question on each core, as for us."""
    layers = {q.model: verifiers.layers_of(q.model) for q in {q.model: q for q in questions}.values()}

    def answer(q: Question) -> str:
        return verifiers.within(seconds, verifier, layers[q.model], q.image.ravel(), q.label, q.epsilon)

    return list(parallel.each(answer, questions, len(questions)))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--questions", type=Path, required=True)
    parser.add_argument("--data_dir", help="where MNIST is")
    parser.add_argument("--every", type=int, default=1, help="take only every so many questions")
    parser.add_argument("--prove", type=float, default=20, help="our seconds for each question")
    parser.add_argument(
        "--ours", nargs="*", choices=["evaluate", "branching"], default=["evaluate", "branching"]
    )
    parser.add_argument("--peers", nargs="*", choices=verifiers.PEERS, default=["milp"])
    parser.add_argument("--peer_seconds", type=float, default=20, help="a peer's seconds for each question")
    flags = parser.parse_args()

    if "marabou" in flags.peers:
        importlib.import_module("maraboupy.Marabou")  # So that no question pays for it.
        tf.compat.v1.enable_v2_behavior()  # That import switches it off.
    questions = read(flags.questions, flags.data_dir)[:: flags.every]
    ours = {"evaluate": by_evaluation, "branching": by_branching}
    contenders: list[tuple[str, Callable[..., list[str]], float]] = [
        *((f"ours: {name}", ours[name], flags.prove) for name in flags.ours),
        *(
            (name, functools.partial(by_peer, verifiers.PEERS[name]), flags.peer_seconds)
            for name in flags.peers
        ),
    ]
    rows = []
    for name, contender, limit in contenders:
        started = time.perf_counter()
        answers = contender(questions, limit)
        seconds = time.perf_counter() - started
        right = sum(answer == q.truth for answer, q in zip(answers, questions, strict=True))
        rows.append([name, limit, right, len(answers) - right - answers.count("open"), f"{seconds:.1f}"])
        print(*rows[-1], flush=True)
    print(f"\n{len(questions)} questions on {parallel.workers(len(questions))} cores.\n")
    print(tabulate(rows, ["Verifier", "Limit (s)", "Decided", "Wrong", "Seconds"], "github"))


if __name__ == "__main__":
    main()
