"""A report as text for the terminal, and the number formats it shares with the page."""

import statistics
import textwrap
from collections.abc import Sequence

from tabulate import tabulate

from roboc_keras.evaluation.results import Results

UPPER_BOUND = "upper bound: no gradient-free attack ran"
GRADIENTS = {"own": "", "surrogate": "gradients from a surrogate", "none": "gradient-free attacks only"}


def render(report: Results) -> str:
    blocks = [
        "\n".join(filter(None, [conditions(report), scored_images(report)])),
        _aligned(
            ["Stage", "Budget", "Examples", "Broken", "Proved", "Accuracy", "Seconds"],
            [
                [
                    s.name,
                    s.budget,
                    f"{s.attacked:,}",
                    f"{s.broken:,}",
                    f"{s.proved:,}" if s.kind == "proof" else "",
                    percent(s.robust_accuracy),
                    f"{s.seconds:.1f}",
                ]
                for s in report.stages
            ],
        ),
        _aligned(
            ["Epsilon", "Robust", "Certified"],
            [
                [f"{p.epsilon:.4g}", percent(p.robust_accuracy), percent(p.certified_accuracy)]
                for p in report.curve
            ],
        ),
        _paper_row(report),
        _aligned(
            ["", "Accuracy", "95% interval", "Balanced", ""],
            [
                [name, percent(accuracy), interval_text(accuracy, report.examples), percent(balanced), note]
                for name, accuracy, balanced, note in headlines(report)
            ],
        ),
        textwrap.fill(f"No certificate: {report.no_certificate}", 100) if report.no_certificate else "",
        *(textwrap.fill(f"Warning: {warning}", 100) for warning in report.warnings),
    ]
    return "\n\n".join(filter(None, blocks))


def headlines(report: Results) -> list[tuple[str, float | None, float | None, str]]:
    """Each figure's name, its value, its mean over the classes, and what must be said beside it."""

    def note(*remarks: str) -> str:
        count = len(report.ignored_classes)
        ignores = f"ignores {count} of {len(report.classes)} classes" if count else ""
        text = "; ".join(filter(None, [ignores, *remarks]))
        return text and f"({text})"

    weaknesses = (GRADIENTS[report.gradients], UPPER_BOUND if report.upper_bound else "")
    floors = [row.certified_accuracy for row in report.classes if row.certified_accuracy is not None]
    floor = statistics.fmean(floors) if floors else None
    return [
        ("Clean", report.clean_accuracy, report.balanced_clean_accuracy, note()),
        ("Robust", report.robust_accuracy, report.balanced_robust_accuracy, note(*weaknesses)),
        ("Certified", report.certified_accuracy, floor, note() if floors else ""),
    ]


def scored_images(report: Results) -> str:
    copies = "" if report.copies is None else f", copies of training images: {report.copies:,}"
    return f"Split: {report.split}{copies}" if report.split else ""


def conditions(report: Results) -> str:
    return (
        f"{report.norm.capitalize()} epsilon {report.epsilon:.4g}, {report.examples:,} examples, "
        f"attacks: {report.suite}, seed {report.seed}, {report.seconds:.1f} s"
    )


def percent(fraction: float | None) -> str:
    return "-" if fraction is None else f"{fraction:.2%}"


def interval(accuracy: float, examples: int) -> tuple[float, float]:
    """Wilson's 95% interval for the accuracy on the population that the examples were drawn from."""
    from scipy import stats

    low, high = stats.binomtest(round(accuracy * examples), examples).proportion_ci(method="wilson")
    return float(low), float(high)


def interval_text(accuracy: float | None, examples: int) -> str:
    return "" if accuracy is None else "{:.1%} to {:.1%}".format(*interval(accuracy, examples))


def _paper_row(report: Results) -> str:
    if not report.columns:
        return ""
    return _aligned(
        ["", *(f"{column.norm.capitalize()} {column.epsilon:.3g}" for column in report.columns)],
        [
            ["clean", *(column.name for column in report.columns)],
            [percent(report.clean_accuracy), *(percent(column.accuracy) for column in report.columns)],
        ],
    )


def _aligned(header: Sequence[str], rows: Sequence[Sequence[str]]) -> str:
    sides = ["left", *["right"] * (len(header) - 1)]
    return tabulate(rows, header, "plain", disable_numparse=True, colalign=sides) if rows else ""
