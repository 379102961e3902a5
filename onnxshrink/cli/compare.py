"""``onnxshrink compare``."""

from __future__ import annotations

from pathlib import Path
from typing import Annotated, Any

import typer

import onnxshrink
from onnxshrink.cli.data import with_data
from onnxshrink.cli.deliver import EXIT_BUDGET
from onnxshrink.cli.options import (
    AsJson,
    Data,
    Everything,
    InputSeed,
    InputShapes,
    Metric,
    Threads,
    number,
    option,
    parse_shapes,
)


@with_data
def compare(
    first: Annotated[Path, typer.Argument(metavar="A.onnx", help="The model to measure against.")],
    second: Annotated[Path, typer.Argument(metavar="B.onnx", help="The model to judge.")],
    data: Data = None,
    metric: Metric = "auto",
    max_drop: Annotated[str | None, option("Exit with 3 if B loses more.", "X|off")] = None,
    tolerance: Annotated[float, number("The % error past which a layer diverges.", "X")] = 1.0,
    input_shape: InputShapes = None,
    everything: Everything = False,
    as_json: AsJson = False,
    threads: Threads = 1,
    seed: InputSeed = 0,
) -> None:
    """Compare any two models by size, latency and quality.

    Also names the first layer at which they diverge. All of --data is judged on.
    """
    from onnxshrink.report import finding_tables, terminal, wording

    options: dict[str, Any] = {
        "data": data,
        "metric": metric,
        "max_drop": max_drop,
        "tolerance": tolerance,
        "input_shapes": parse_shapes(input_shape, first),
        "threads": threads,
        "seed": seed,
    }
    with terminal.progress_bars() as track:
        found = onnxshrink.compare(first, second, progress=track, **options)
    if as_json:
        typer.echo(found.to_json(), nl=False)
    else:
        terminal.show(finding_tables.comparison(found, everything))
    if not found.quality.passed:
        terminal.show_error(wording.missed_budget(found.quality))
        raise typer.Exit(EXIT_BUDGET)
