"""``onnxshrink inspect``."""

from __future__ import annotations

from pathlib import Path
from typing import Annotated

import typer

import onnxshrink
from onnxshrink.cli.data import with_data
from onnxshrink.cli.options import (
    AsJson,
    Data,
    Everything,
    InputSeed,
    InputShapes,
    Threads,
    parse_shapes,
)


@with_data
def inspect(
    model: Annotated[Path, typer.Argument(metavar="MODEL.onnx", help="The model to look into.")],
    data: Data = None,
    input_shape: InputShapes = None,
    everything: Everything = False,
    as_json: AsJson = False,
    threads: Threads = 1,
    seed: InputSeed = 0,
) -> None:
    """Show where a model's bytes, multiplies and time go.

    Also shows which passes apply. It runs on the first sample of --data, or on a made-up one.
    """
    from onnxshrink.report import finding_tables, terminal

    shapes = parse_shapes(input_shape, model)
    found = onnxshrink.inspect(model, data=data, input_shapes=shapes, threads=threads, seed=seed)
    if as_json:
        typer.echo(found.to_json(), nl=False)
    else:
        terminal.show(finding_tables.inspection(found, everything))
