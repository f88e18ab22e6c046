"""A report as one HTML page that needs no other file, no script and no network."""

from pathlib import PurePath

from roboc_keras.evaluation import confusion, pictures, summary
from roboc_keras.evaluation.results import Results


def render(report: Results) -> str:
    import jinja2

    environment = jinja2.Environment(
        loader=jinja2.PackageLoader(__package__, "."),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters.update(
        percent=summary.percent,
        interval=summary.interval_text,
        epsilon=summary.epsilon_text,
        points=summary.points,
        count="{:,}".format,
        short_name=lambda dataset: PurePath(dataset).name if PurePath(dataset).is_absolute() else dataset,
    )
    return environment.get_template("page.html").render(
        report=report, summary=summary, pictures=pictures, confusion=confusion.under_attack(report)
    )
