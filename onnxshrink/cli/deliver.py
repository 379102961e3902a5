"""Writing and showing the result of a command that makes a model."""

import os
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Any

import typer

import onnxshrink
from onnxshrink.utils.errors import UsageError
from onnxshrink.utils.files import check_writable
from onnxshrink.utils.torchrun import rank

if TYPE_CHECKING:
    from onnxshrink.pipeline.result import Result

EXIT_BUDGET = 3


def deliver(
    work: Callable[..., Result],
    options: dict[str, Any],
    out: Path,
    report: Path | None,
    models: list[Path],
    inputs: list[Path | None],
    recipe: Path | None = None,
) -> None:
    """Do the work, then write and show the result; or, past the budget, its rejected sibling."""
    from onnxshrink.report import tables, terminal
    from onnxshrink.report.document import check_report_path

    check_writable(out)
    rejected = out.with_name(f"{out.name.removesuffix('.onnx')}.rejected.onnx")
    _check_destinations(out, rejected, [*filter(None, (report, recipe))], models, inputs)
    if report is not None:
        check_report_path(report)
    rejection = None
    with terminal.progress_bars() as track:
        try:
            result = work(**options, progress=track)
        except onnxshrink.BudgetError as error:
            result, rejection, out = error.result, error, rejected
    if rank() != 0:  # Under torchrun one process writes, and gives the exit code.
        return
    if report is not None:
        result.report.save(report)
    result.save(out)
    if recipe is not None:
        result.save_recipe(recipe)
    written = tables.plain(f"Wrote {out} in {result.report.seconds:.1f} s.")
    terminal.show([*tables.summary(result.report), written])
    if rejection is not None:
        terminal.show_error(f"{rejection} The rejected model is {out}.")
        raise typer.Exit(EXIT_BUDGET)


def _check_destinations(
    out: Path, rejected: Path, extras: list[Path], models: list[Path], inputs: list[Path | None]
) -> None:
    """Nothing that is read, or written too, may be overwritten. Only ``out`` may be a model."""
    originals = {os.path.realpath(model) for model in models}
    if os.path.realpath(rejected) in originals:
        raise UsageError(f"A rejected result would overwrite {rejected}. Pick another output name.")
    read = [*inputs, *(Path(f"{model}.data") for model in models)]
    taken = {os.path.realpath(path) for path in read if path is not None}
    for path in (out, *extras):
        check_writable(path)
        if (place := os.path.realpath(path)) in taken:
            raise UsageError(f"{path} is in use, and would be overwritten. Pick another name.")
        taken |= {place, os.path.realpath(rejected), *originals}
