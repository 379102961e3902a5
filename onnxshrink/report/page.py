"""A report as one self-contained HTML page, which runs no script and makes no request."""

import base64
import json
from collections.abc import Callable
from functools import partial

import jinja2

from onnxshrink.report import wording
from onnxshrink.report.record import RunRecord


def render_page(report: RunRecord) -> str:
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader(__package__, "."),
        autoescape=True,
        finalize=wording.printable,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    acting = [each for each in report.passes if each.changed or each.untouched or each.sensitivity]
    return environment.get_template("page.html.jinja").render(
        report=report,
        wording=wording,
        acting=acting,
        layers=_in_order([[*x.sensitivity, *x.changed, *x.untouched] for x in acting]),
        plot=_plot,
        as_json=partial(json.dumps, ensure_ascii=False),
    )


def _in_order(lists: list[list[str]]) -> list[str]:
    """All names once. The longest list is the best guide to the order of the layers."""
    ranked = sorted(lists, key=lambda names: len(set(names)), reverse=True)
    return list(dict.fromkeys(name for names in ranked for name in names))


def _plot(name: str, *arguments: object) -> str:
    """A plot as the source of an image, where its ids and styles cannot reach the page."""
    from onnxshrink.report import plots  # matplotlib takes half a second to import.

    draw: Callable[..., str] = getattr(plots, name)
    return "data:image/svg+xml;base64," + base64.b64encode(draw(*arguments).encode()).decode()
