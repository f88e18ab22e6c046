"""The page's pictures, as data URLs."""

import base64
import io

import numpy as np

from roboc_keras.evaluation import summary
from roboc_keras.evaluation.results import Results

THUMBNAIL = (224, 224)
_MOST_LINES = 12
"""A signal with more channels is drawn as a grey image."""
_CURVE_POINTS = 400
_ATTACKED, _PROVED = "#c98a1b", "#1f7a5c"


def magnified(perturbation: np.ndarray) -> np.ndarray:
    """Grey where nothing changed, and black or white at the largest change."""
    return 0.5 + perturbation / (2 * max(np.abs(perturbation).max(), 1e-12))


def picture(values: np.ndarray) -> str:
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


def curves(report: Results) -> str:
    """Accuracy against ε: lines from the radii, and marks where whole evaluations ran."""
    from matplotlib.figure import Figure
    from matplotlib.ticker import PercentFormatter

    figure = Figure(figsize=(5.6, 3.1), layout="constrained")
    axes = figure.subplots()
    axes.axhline(report.clean_accuracy, color="#8a94a0", linestyle=":", label="clean")
    has_radii = report.broken_radii is not None
    if has_radii:
        ticks = summary.round_epsilons(report)
        points = summary.radius_curve(report, np.linspace(0, ticks[-1], _CURVE_POINTS).tolist())
        axes.set_xticks(ticks, map(summary.epsilon_text, ticks), fontsize=9)
        axes.axvline(report.epsilon, color="#1d2530", linewidth=0.8, linestyle="--", label="this report's ε")
    else:
        points = report.curve
        ticks = [point.epsilon for point in points]
        axes.set_xticks(ticks, map(summary.epsilon_text, ticks), rotation=45 * (len(ticks) > 8))
    for name, colour in (("robust", _ATTACKED), ("certified", _PROVED)):
        if getattr(report, f"{name}_accuracy") is not None:
            for drawn, style, label in ((points, "-", name), (report.curve, "o", None)):
                accuracies = [getattr(point, f"{name}_accuracy") for point in drawn]
                axes.plot([point.epsilon for point in drawn], accuracies, style, c=colour, label=label)
    axes.set(xlabel=f"ε ({report.norm.capitalize()})", ylabel="accuracy", ylim=(-0.02, 1.02))
    axes.yaxis.set_major_formatter(PercentFormatter(1))
    axes.spines[["top", "right"]].set_visible(False)
    figure.legend(frameon=False, loc="outside upper center", ncols=4, columnspacing=1.2, handlelength=1.5)
    figure.savefig(encoded := io.BytesIO(), format="svg")
    return _data_url("image/svg+xml", encoded)


def _data_url(kind: str, content: io.BytesIO) -> str:
    return f"data:{kind};base64,{base64.b64encode(content.getvalue()).decode()}"
