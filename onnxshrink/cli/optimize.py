"""``onnxshrink optimize``."""

from __future__ import annotations

from pathlib import Path
from typing import Annotated, Any

import typer

import onnxshrink
from onnxshrink.cli.data import files_of, with_data
from onnxshrink.cli.deliver import deliver
from onnxshrink.cli.options import (
    Data,
    Device,
    EvalData,
    InputShapes,
    MaxDrop,
    Metric,
    Out,
    ReportPath,
    Seed,
    Threads,
    TimeLimit,
    option,
    parse_shapes,
)


@with_data
def optimize(
    model: Annotated[Path, typer.Argument(metavar="IN.onnx", help="The model to compress.")],
    out: Out,
    passes: Annotated[
        str | None,
        option("Passes and options, as in svd:rank=64,quant.  [default: auto]", "SPEC"),
    ] = None,
    data: Data = None,
    eval_data: EvalData = None,
    metric: Metric = "auto",
    max_drop: MaxDrop = None,
    goal: Annotated[str, option("What to gain first.", "speed|size")] = "speed",
    target_size: Annotated[
        str | None, option("Stop at this file size, such as 10MB.", "SIZE")
    ] = None,
    target_speedup: Annotated[str | None, option("Stop at this speed-up.", "X")] = None,
    recipe: Annotated[
        Path | None, option("Replay a saved plan, without searching.", "FILE")
    ] = None,
    save_recipe: Annotated[Path | None, option("Save the chosen plan as TOML.", "FILE")] = None,
    time_limit: TimeLimit = "15m",
    input_shape: InputShapes = None,
    exclude: Annotated[
        list[str] | None, option("Layers to leave alone. May be repeated.", "GLOB")
    ] = None,
    report: ReportPath = None,
    portable: Annotated[bool, typer.Option("--portable", help="Standard ONNX only.")] = False,
    threads: Threads = 1,
    seed: Seed = 0,
    device: Device = "cpu",
) -> None:
    """Compress a model, and measure what that cost."""
    options: dict[str, Any] = {
        "data": data,
        "eval_data": eval_data,
        "metric": metric,
        "max_drop": max_drop,
        "goal": goal,
        "target_size": target_size,
        "target_speedup": target_speedup,
        "recipe": recipe,
        "time_limit": time_limit,
        "input_shapes": parse_shapes(input_shape, model),
        "exclude": exclude or (),
        "portable": portable,
        "threads": threads,
        "seed": seed,
        "device": device,
    }
    deliver(
        lambda track: onnxshrink.optimize(model, passes, progress=track, **options),
        out,
        report,
        [model],
        [*files_of(data, eval_data), recipe],
        save_recipe,
    )
