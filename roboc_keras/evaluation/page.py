"""A report as one HTML page that needs no other file, no script and no network."""

import base64
import io
from typing import TYPE_CHECKING

import numpy as np

from roboc_keras.evaluation import table

if TYPE_CHECKING:
    from roboc_keras.evaluation.report import Report

THUMBNAIL = (224, 224)


def render(report: "Report") -> str:
    import jinja2

    environment = jinja2.Environment(
        loader=jinja2.PackageLoader(__package__, "."),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters.update(percent=table.percent, interval=table.interval_text, png=_png)
    return environment.get_template("page.html").render(
        report=report,
        conditions=table.conditions(report),
        scored_images=table.scored_images(report),
        headlines=table.headlines(report),
        magnified=_magnified,
        curve=_curve(report) if report.curve else None,
    )


def _magnified(perturbation: np.ndarray) -> np.ndarray:
    """Grey where nothing changed, and black or white at the largest change."""
    return 0.5 + perturbation / (2 * max(np.abs(perturbation).max(), 1e-12))


def _png(image: np.ndarray) -> str:
    from PIL import Image

    pixels = image if image.shape[-1] == 3 else image.mean(axis=-1)
    picture = Image.fromarray(np.rint(pixels * 255).astype(np.uint8))
    picture.thumbnail(THUMBNAIL)
    picture.save(encoded := io.BytesIO(), "PNG")
    return _data_url("image/png", encoded)


def _curve(report: "Report") -> str:
    from matplotlib.figure import Figure
    from matplotlib.ticker import PercentFormatter

    figure = Figure(figsize=(6.4, 3.2), layout="constrained")
    axes = figure.subplots()
    epsilons = [point.epsilon for point in report.curve]
    axes.axhline(report.clean_accuracy, color="#8a94a0", linestyle=":", label="clean")
    axes.plot(epsilons, [point.robust_accuracy for point in report.curve], "o-", c="#c98a1b", label="robust")
    if report.certified_accuracy is not None:
        floor = np.array([point.certified_accuracy for point in report.curve], dtype=float)
        axes.plot(epsilons, floor, "s-", c="#1f7a5c", label="certified")
    axes.set(xlabel=f"ε ({report.norm.capitalize()})", ylabel="accuracy", ylim=(-0.02, 1.02))
    axes.yaxis.set_major_formatter(PercentFormatter(1))
    axes.spines[["top", "right"]].set_visible(False)
    axes.legend(frameon=False)
    figure.savefig(encoded := io.BytesIO(), format="svg")
    return _data_url("image/svg+xml", encoded)


def _data_url(kind: str, content: io.BytesIO) -> str:
    return f"data:{kind};base64,{base64.b64encode(content.getvalue()).decode()}"
