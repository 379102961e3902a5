"""``onnxshrink passes``."""

from __future__ import annotations

from typing import Annotated

import typer


def list_passes(
    name: Annotated[str | None, typer.Argument(help="A pass whose options to show.")] = None,
) -> None:
    """List the passes, or show the options of one."""
    from onnxshrink import pipeline
    from onnxshrink.report import terminal

    if name is None:
        terminal.show_passes([pipeline.pass_class(each) for each in pipeline.pass_names()])
    else:
        terminal.show_pass(pipeline.pass_class(name))
