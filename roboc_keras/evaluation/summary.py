"""The sentences and derived figures that the terminal and the page share."""

import math
import statistics
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from roboc_keras.evaluation.results import ClassFigures, Point, Results, StageResult
from roboc_keras.evaluation.uncertainty import interval

UPPER_BOUND = "upper bound: no gradient-free attack ran"
GRADIENTS = {"own": "", "surrogate": "gradients from a surrogate", "none": "gradient-free attacks only"}
_WEAKEST_NAMED = 3
_MOST_EPSILONS = 8


class Headline(NamedTuple):
    name: str
    accuracy: float | None
    balanced: float | None
    note: str


class FoldedStage(NamedTuple):
    """All the runs of one attack or proof. `tries` counts an example once for each run that it was in."""

    name: str
    kind: str
    budget: str
    tries: int
    broken: int
    proved: int
    seconds: float


def threat(report: Results, symbol: str = "epsilon") -> str:
    return f"{report.norm.capitalize()} {symbol} {epsilon_text(report.epsilon)}"


def bracket(report: Results) -> str:
    """Where the true accuracy under attack lies, on these examples."""
    if report.exact:
        return f"{percent(report.robust_accuracy)}, exact"
    if not report.certified_accuracy:
        return f"at most {percent(report.robust_accuracy)}"
    return f"between {percent(report.certified_accuracy)} and {percent(report.robust_accuracy)}"


def verdict_counts(report: Results) -> dict[str, int]:
    """From the accuracies, which every format has."""
    shares = (report.certified_accuracy or 0, report.robust_accuracy, report.clean_accuracy, 1)
    proved, robust, clean, total = (round(share * report.examples) for share in shares)
    # A random classifier can be right more often under attack than on its one clean pass.
    clean = max(clean, robust)
    return {"proved": proved, "open": robust - proved, "broken": clean - robust, "wrong": total - clean}


def headlines(report: Results) -> list[Headline]:
    """Each figure, its mean over the classes, and what must be said beside it."""

    def note(*remarks: str) -> str:
        count = len(report.ignored_classes)
        ignores = f"ignores {count} of {len(report.classes)} classes" if count else ""
        text = "; ".join(filter(None, [ignores, *remarks]))
        return text and f"({text})"

    weaknesses = (GRADIENTS[report.gradients], UPPER_BOUND if report.upper_bound and not report.exact else "")
    floors = [row.certified_accuracy for row in report.classes if row.certified_accuracy is not None]
    floor = statistics.fmean(floors) if floors else None
    return [
        Headline("Clean", report.clean_accuracy, report.balanced_clean_accuracy, note()),
        Headline("Robust", report.robust_accuracy, report.balanced_robust_accuracy, note(*weaknesses)),
        Headline("Certified", report.certified_accuracy, floor, note() if floors else ""),
    ]


def weakest_first(report: Results) -> list[ClassFigures]:
    return sorted(report.classes, key=lambda row: (row.robust_accuracy, -row.examples))


def about_classes(report: Results) -> list[str]:
    """What a constant answer would score, and where the model does worst."""
    if len(report.classes) < 2:
        return []
    largest = max(report.classes, key=lambda row: row.examples)
    weakest = weakest_first(report)[: min(_WEAKEST_NAMED, len(report.classes) // 2)]
    listed = ", ".join(f"{row.name} ({row.robust_accuracy:.0%} of {row.examples:,})" for row in weakest)
    return [
        f"Always answering the largest class, {largest.name}, would score "
        f"{percent(largest.examples / report.examples)}, and {percent(1 / len(report.classes))} as a mean "
        "over the classes.",
        f"Weakest under attack: {listed}.",
    ]


def about_comparison(report: Results) -> str:
    assert report.comparison
    other = report.comparison
    (robust,) = (row for row in other.differences if row.name == "robust")
    at = "" if other.epsilon == report.epsilon else f" (at epsilon {epsilon_text(other.epsilon)})"
    if robust.low <= 0 <= robust.high:
        return f"These examples do not tell this model from {other.model}{at} under attack."
    return (
        f"This model withstands the attacks {'better' if robust.low > 0 else 'worse'} than {other.model}{at}."
    )


def folded_stages(report: Results) -> list[FoldedStage]:
    """One row for each attack or proof that was given any example, in the order of their first runs."""
    runs: dict[str, list[StageResult]] = {}
    for stage in report.stages:
        if stage.attacked:
            runs.setdefault(stage.name, []).append(stage)
    return [
        FoldedStage(
            name,
            stages[0].kind,
            f"{len(stages)} runs" if stages[1:] else stages[0].budget,
            sum(stage.attacked for stage in stages),
            sum(stage.broken for stage in stages),
            sum(stage.proved for stage in stages),
            sum(stage.seconds for stage in stages),
        )
        for name, stages in runs.items()
    ]


def curve(report: Results) -> Sequence[Point]:
    """Accuracy against ε for a table: that of the evaluations if there were several, or else of the radii."""
    if report.curve or report.broken_radii is None:
        return report.curve
    others = [epsilon for epsilon in round_epsilons(report)[1:] if not math.isclose(epsilon, report.epsilon)]
    return radius_curve(report, sorted([*others, report.epsilon]))


def radius_curve(report: Results, epsilons: Sequence[float]) -> Sequence[Point]:
    broken, proved = report.broken_radii, report.proved_radii
    assert broken is not None
    return [
        Point(
            epsilon,
            float(np.mean(broken > epsilon)),
            None if proved is None else float(np.mean((proved >= epsilon) & (broken > 0))),
        )
        for epsilon in epsilons
    ]


def round_epsilons(report: Results) -> list[float]:
    """Evenly spaced round values, from 0 to beyond the report's ε and nearly all of its broken radii."""
    from matplotlib.ticker import MaxNLocator

    assert report.broken_radii is not None
    found = report.broken_radii[np.isfinite(report.broken_radii) & (report.broken_radii > 0)]
    highest = max(report.epsilon, np.quantile(found, 0.95) if found.size else 0) or 1
    unit = 255 if "/" in epsilon_text(report.epsilon) else 1
    locator = MaxNLocator(_MOST_EPSILONS, steps=[1, 2, 4, 5, 10], integer=unit > 1)
    return [round(float(tick), 12) / unit for tick in locator.tick_values(0, highest * unit)]


def conditions(report: Results) -> str:
    branching = f", branching {report.prove:g} s each" if report.prove and not report.no_certificate else ""
    return (
        f"{threat(report)}, {report.examples:,} examples, attacks: {report.suite}{branching}, "
        f"seed {report.seed}, {report.seconds:.1f} s"
    )


def scored_images(report: Results) -> str:
    copies = "" if report.copies is None else f", copies of training images: {report.copies:,}"
    return f"Split: {report.split}{copies}" if report.split else ""


def epsilon_text(epsilon: float) -> str:
    """In levels of 255, such as `8/255`, where that is exact and a short decimal is not."""
    levels = round(255 * epsilon, 2)
    is_short = math.isclose(epsilon, round(epsilon, 4), rel_tol=1e-6)
    if not is_short and math.isclose(epsilon, levels / 255, rel_tol=1e-6):
        return f"{levels:g}/255"
    return f"{epsilon:.4g}"


def percent(fraction: float | None) -> str:
    return "-" if fraction is None else f"{fraction:.2%}"


def points(difference: float) -> str:
    return f"{100 * difference:+.2f}"


def interval_text(accuracy: float | None, examples: int) -> str:
    return "" if accuracy is None else "{:.1%} to {:.1%}".format(*interval(accuracy, examples))
