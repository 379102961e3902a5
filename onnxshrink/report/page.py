"""A report as one self-contained HTML page."""

from __future__ import annotations

import io
from typing import TYPE_CHECKING

from rich.console import Console

from onnxshrink.report import tables

if TYPE_CHECKING:
    from onnxshrink.report.record import Report


def render_page(report: Report) -> str:
    console = Console(file=io.StringIO(), record=True, width=140)
    console.print(*tables.summary(report), sep="\n")
    for record in report.passes:
        if record.changed or record.untouched:
            console.print("", tables.layer_table(record))
    return console.export_html()
