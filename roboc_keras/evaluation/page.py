"""A report as one HTML page that needs no other file, no script and no network."""

import base64
import io

import numpy as np

from roboc_keras.evaluation import table
from roboc_keras.evaluation.results import Results

THUMBNAIL = (224, 224)
_MOST_LINES = 12
"""A signal with more channels is drawn as a grey image."""


def render(report: Results) -> str:
    import jinja2

    environment = jinja2.Environment(
        loader=jinja2.PackageLoader(__package__, "."),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters.update(percent=table.percent, interval=table.interval_text, picture=_picture)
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


def _picture(values: np.ndarray) -> str:
    """An image as it is, a signal as lines, and a volume or a video by its middle slice."""
    from PIL import Image

    while values.ndim > 3:
        values = values[len(values) // 2]
    plane = np.atleast_2d(values.squeeze())
    if values.ndim == 3 and 1 not in values.shape[:2]:
        plane = values if values.shape[-1] == 3 else values.mean(axis=-1)
    elif min(plane.shape) <= _MOST_LINES and (
        min(plane.shape) == 1 or max(plane.shape) >= 4 * min(plane.shape)
    ):
        return _lines(plane if plane.shape[0] < plane.shape[1] else plane.T)
    picture = Image.fromarray(np.rint(plane * 255).astype(np.uint8))
    picture.thumbnail(THUMBNAIL)
    picture.save(encoded := io.BytesIO(), "PNG")
    return _data_url("image/png", encoded)


def _lines(channels: np.ndarray) -> str:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(2.24, 1.6), facecolor="#f3f5f7")
    axes = figure.add_axes((0, 0, 1, 1), ylim=(-0.02, 1.02))
    axes.plot(channels.T, linewidth=1.2)
    axes.set_axis_off()
    figure.savefig(encoded := io.BytesIO(), format="png")
    return _data_url("image/png", encoded)


def _curve(report: Results) -> str:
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
