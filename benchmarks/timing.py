"""Timing contenders side by side, and the table in which all benchmarks print it."""

import statistics
import time
from collections.abc import Callable, Mapping

from tabulate import tabulate

OURS = "ours"


def seconds(job: Callable[[], object], clock: Callable[[], float] = time.perf_counter) -> float:
    started = clock()
    job()
    return clock() - started


def race(
    jobs: Mapping[str, Callable[[], object]], rounds: int = 3, at_least: float = 0.0
) -> dict[str, float]:
    """Median seconds of each job after a call to warm up. They take turns, so that noise hits all alike."""
    for job in jobs.values():
        job()
    times: list[list[float]] = []
    end = time.perf_counter() + at_least
    while len(times) < rounds or time.perf_counter() < end:
        times.append([seconds(job) for job in jobs.values()])
    return dict(zip(jobs, map(statistics.median, zip(*times, strict=True)), strict=True))


def header(*more: str) -> None:
    names = ["Job", "Ours", "Fastest peer", "Its time", "Ratio", *more]
    print(tabulate([], names, "github"))


def row(job: str, times: Mapping[str, float], *more: str) -> None:
    """`times` holds the seconds of `OURS` and of each peer."""
    peer = min(times.keys() - {OURS}, key=times.__getitem__)
    cells = [
        job,
        duration(times[OURS]),
        peer,
        duration(times[peer]),
        f"{times[peer] / times[OURS]:.2f}×",
        *more,
    ]
    print(tabulate([cells], tablefmt="orgtbl", disable_numparse=True), flush=True)


def duration(seconds: float) -> str:
    return f"{seconds:.3g} s" if seconds >= 1 else f"{1000 * seconds:.3g} ms"
