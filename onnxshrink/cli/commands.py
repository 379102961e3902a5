"""The commands. Each declares its options, and hands them to the Python API."""

from pathlib import Path
from typing import Annotated, Any

import typer

import onnxshrink
from onnxshrink.cli.data import files_of, with_data
from onnxshrink.cli.deliver import EXIT_BUDGET, deliver
from onnxshrink.cli.options import (
    DATA_HELP,
    AsJson,
    Data,
    Device,
    EvalData,
    Everything,
    InputSeed,
    InputShapes,
    MaxDrop,
    Metric,
    Out,
    ReportPath,
    Seed,
    Threads,
    TimeLimit,
    integer,
    number,
    option,
    parse_shapes,
)


def _forwarded(arguments: dict[str, Any], *own: str) -> dict[str, Any]:
    """The arguments that the API takes under the same names: all but the command's ``own``."""
    return {name: value for name, value in arguments.items() if name not in own}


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
    options = _forwarded(locals(), "out", "report", "save_recipe", "input_shape", "exclude")
    options |= {"input_shapes": parse_shapes(input_shape, model), "exclude": exclude or ()}
    inputs = [*files_of(data, eval_data), recipe]
    deliver(onnxshrink.optimize, options, out, report, [model], inputs, save_recipe)


@with_data
def distill(
    teacher: Annotated[
        Path, typer.Argument(metavar="TEACHER.onnx", help="The model to learn from.")
    ],
    student: Annotated[Path, typer.Argument(metavar="STUDENT.onnx", help="The model to train.")],
    out: Out,
    data: Annotated[Path, option(DATA_HELP)],
    eval_data: EvalData = None,
    metric: Metric = "auto",
    max_drop: MaxDrop = None,
    epochs: Annotated[float | None, number("Passes over the samples.", "N")] = None,
    lr: Annotated[float | None, number("AdamW's peak learning rate.", "X")] = None,
    batch: Annotated[int | None, integer("Samples per step and process.")] = None,
    weight_decay: Annotated[float | None, number("AdamW's weight decay.", "X")] = None,
    temperature: Annotated[float | None, number("Softens the class scores.", "X")] = None,
    alpha: Annotated[float | None, number("The share of the hard labels.", "X")] = None,
    augment: Annotated[bool, option("Mix float inputs, and crop and mirror images.")] = True,
    checkpoint: Annotated[Path | None, option("Save the state here, and resume.", "FILE")] = None,
    time_limit: TimeLimit = "15m",
    report: ReportPath = None,
    threads: Threads = 1,
    seed: Seed = 0,
    device: Device = "cpu",
) -> None:
    """Distill a larger model into a smaller one.

    'onnxshrink passes finetune' shows the defaults of the training options.
    """
    options = _forwarded(locals(), "out", "report")
    inputs = [*files_of(data, eval_data), checkpoint]
    deliver(onnxshrink.distill, options, out, report, [teacher, student], inputs)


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


@with_data
def compare(
    first: Annotated[Path, typer.Argument(metavar="A.onnx", help="The model to measure against.")],
    second: Annotated[Path, typer.Argument(metavar="B.onnx", help="The model to measure.")],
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

    Also names the first layer at which they diverge. All of --data is test data.
    """
    options = _forwarded(locals(), "input_shape", "everything", "as_json")
    options["input_shapes"] = parse_shapes(input_shape, first)
    from onnxshrink.report import finding_tables, terminal, wording

    with terminal.progress_bars() as track:
        found = onnxshrink.compare(**options, progress=track)
    if as_json:
        typer.echo(found.to_json(), nl=False)
    else:
        terminal.show(finding_tables.comparison(found, everything))
    if not found.quality.passed:
        terminal.show_error(wording.missed_budget(found.quality))
        raise typer.Exit(EXIT_BUDGET)


def list_passes(
    name: Annotated[str | None, typer.Argument(help="A pass whose options to show.")] = None,
) -> None:
    """List the passes, or show the options of one."""
    from onnxshrink.cli import pass_tables
    from onnxshrink.report import terminal

    terminal.show(pass_tables.all_passes() if name is None else pass_tables.one_pass(name))
