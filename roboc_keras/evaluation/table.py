"""A report as text for the terminal: the answer first, and how it was found last."""

import textwrap
from collections.abc import Sequence

from tabulate import tabulate

from roboc_keras.evaluation import summary
from roboc_keras.evaluation.results import Results
from roboc_keras.evaluation.summary import epsilon_text, interval_text, percent, points

_WIDTH = 100


def render(report: Results) -> str:
    counts = ", ".join(f"{count:,} {verdict}" for verdict, count in summary.verdict_counts(report).items())
    blocks = [
        _lines(f"Accuracy under attack at {summary.threat(report)}: {summary.bracket(report)}", counts),
        _aligned(
            ["", "Accuracy", "95% interval", "Mean over classes", ""],
            [
                [name, percent(accuracy), interval_text(accuracy, report.examples), percent(balanced), note]
                for name, accuracy, balanced, note in summary.headlines(report)
            ],
        ),
        _lines(*summary.about_classes(report)),
        _lines(f"No certificate: {report.no_certificate}") if report.no_certificate else "",
        *(_lines(f"Warning: {warning}") for warning in report.warnings),
        *_comparison(report),
        _aligned(
            ["Epsilon", "Robust", "Certified"],
            [
                [
                    epsilon_text(point.epsilon),
                    percent(point.robust_accuracy),
                    percent(point.certified_accuracy),
                ]
                for point in summary.curve(report)
            ],
        ),
        _paper_row(report),
        _stages(report),
        _lines(summary.conditions(report), summary.scored_images(report)),
    ]
    return "\n\n".join(filter(None, blocks))


def _comparison(report: Results) -> list[str]:
    if report.comparison is None:
        return []
    rows = [
        [
            row.name.capitalize(),
            percent(row.accuracy),
            percent(row.other_accuracy),
            points(row.accuracy - row.other_accuracy),
            f"{points(row.low)} to {points(row.high)}",
        ]
        for row in report.comparison.differences
    ]
    return [
        _lines(summary.about_comparison(report)),
        _aligned(["", "This model", "The other", "Difference", "Paired 95% interval"], rows),
        *(_lines(f"Warning about the other model: {warning}") for warning in report.comparison.warnings),
    ]


def _paper_row(report: Results) -> str:
    if not report.columns:
        return ""
    return _aligned(
        ["", *(f"{column.norm.capitalize()} {epsilon_text(column.epsilon)}" for column in report.columns)],
        [
            ["clean", *(column.name for column in report.columns)],
            [percent(report.clean_accuracy), *(percent(column.accuracy) for column in report.columns)],
        ],
    )


def _stages(report: Results) -> str:
    rows = [
        [
            stage.name,
            stage.budget,
            f"{stage.tries:,}",
            f"{stage.broken:,}",
            f"{stage.proved:,}" if stage.kind == "proof" else "",
            f"{stage.seconds:.1f}",
        ]
        for stage in summary.folded_stages(report)
    ]
    return _aligned(["Stage", "Budget", "Tries", "Broken", "Proved", "Seconds"], rows)


def _lines(*sentences: str) -> str:
    return "\n".join(textwrap.fill(sentence, _WIDTH) for sentence in sentences if sentence)


def _aligned(header: Sequence[str], rows: Sequence[Sequence[str]]) -> str:
    sides = ["left", *["right"] * (len(header) - 1)]
    return tabulate(rows, header, "plain", disable_numparse=True, colalign=sides) if rows else ""
