"""``onnxshrink passes``."""

from __future__ import annotations

from typing import Annotated

import typer


def list_passes(
    name: Annotated[str | None, typer.Argument(help="A pass whose options to show.")] = None,
) -> None:
    """List the passes, or show the options of one."""
    from onnxshrink.cli import pass_tables
    from onnxshrink.report import terminal

    terminal.show(pass_tables.all_passes() if name is None else pass_tables.one_pass(name))
