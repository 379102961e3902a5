"""The command line. Heavy imports wait until a command runs."""

from __future__ import annotations

import re
import signal
import sys
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

import onnxshrink
from onnxshrink.errors import BudgetError, InputError, UsageError
from onnxshrink.ranks import rank

if TYPE_CHECKING:
    from onnxshrink.progress import Track
    from onnxshrink.result import Result

EXIT_BAD_INPUT, EXIT_BUDGET = 2, 3

app = typer.Typer(
    help=onnxshrink.__doc__,
    add_completion=False,
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
    context_settings={"help_option_names": ["-h", "--help"]},
)


def _option(text: str, metavar: str | None = None) -> Any:
    return typer.Option(help=text, metavar=metavar)


Out = Annotated[Path, typer.Argument(metavar="OUT.onnx", help="Where the result goes.")]
Data = Annotated[Path | None, _option("Samples: an .npz, or a folder with one .npz per feed.")]
EvalData = Annotated[Path | None, _option("Samples to judge on, in place of a part of --data.")]
Metric = Annotated[str, _option("auto, top1, cosine, error, perplexity or FILE.py:FUNC.", "NAME")]
MaxDrop = Annotated[str | None, _option("The largest drop allowed, or off.", "X|off")]
TimeLimit = Annotated[str, _option("When searches and training stop.", "TIME")]
ReportPath = Annotated[Path | None, _option("Write a report: FILE.json or FILE.html.", "FILE")]
Threads = Annotated[int, _option("The threads with which latency is measured.", "N")]
Seed = Annotated[int, _option("The same seed gives the same file.", "N")]
Device = Annotated[str, _option("Where passes that train do so.", "cpu|cuda")]


@app.command()
def optimize(
    model: Annotated[Path, typer.Argument(metavar="IN.onnx", help="The model to compress.")],
    out: Out,
    passes: Annotated[
        str | None,
        _option("Passes and options, as in svd:rank=64,quant.  [default: svd,quant]", "SPEC"),
    ] = None,
    data: Data = None,
    eval_data: EvalData = None,
    metric: Metric = "auto",
    max_drop: MaxDrop = None,
    goal: Annotated[str, _option("What to gain first.", "speed|size")] = "speed",
    time_limit: TimeLimit = "15m",
    input_shape: Annotated[
        list[str] | None, _option("The shape to time at. Repeat per input.", "NAME:1,3,224,224")
    ] = None,
    exclude: Annotated[
        list[str] | None, _option("Layers to leave alone. May be repeated.", "GLOB")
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
        "time_limit": time_limit,
        "input_shapes": dict(map(_parse_shape, input_shape or ())),
        "exclude": exclude or (),
        "portable": portable,
        "threads": threads,
        "seed": seed,
        "device": device,
    }
    _deliver(
        lambda track: onnxshrink.optimize(model, passes, progress=track, **options),
        out,
        report,
        [model],
        [data, eval_data],
    )


@app.command()
def distill(
    teacher: Annotated[Path, typer.Argument(metavar="TEACHER.onnx", help="The model to imitate.")],
    student: Annotated[Path, typer.Argument(metavar="STUDENT.onnx", help="The model to train.")],
    out: Out,
    data: Annotated[Path, _option("Samples: an .npz, or a folder with one .npz per feed.")],
    eval_data: EvalData = None,
    metric: Metric = "auto",
    max_drop: MaxDrop = None,
    epochs: Annotated[float | None, _option("Passes over the samples.", "N")] = None,
    lr: Annotated[float | None, _option("AdamW's peak learning rate.", "X")] = None,
    batch: Annotated[int | None, _option("Samples per step and process.", "N")] = None,
    weight_decay: Annotated[float | None, _option("AdamW's weight decay.", "X")] = None,
    temperature: Annotated[float | None, _option("Softens the class scores.", "X")] = None,
    alpha: Annotated[float | None, _option("The share of the hard labels.", "X")] = None,
    augment: Annotated[bool, _option("Mix float inputs, and crop and mirror images.")] = True,
    checkpoint: Annotated[Path | None, _option("Save the state here, and resume.", "FILE")] = None,
    time_limit: TimeLimit = "15m",
    report: ReportPath = None,
    threads: Threads = 1,
    seed: Seed = 0,
    device: Device = "cpu",
) -> None:
    """Train a smaller model to imitate a larger one.

    'onnxshrink passes finetune' shows the defaults of the training options.
    """
    options: dict[str, Any] = {
        "data": data,
        "eval_data": eval_data,
        "metric": metric,
        "max_drop": max_drop,
        "epochs": epochs,
        "lr": lr,
        "batch": batch,
        "weight_decay": weight_decay,
        "temperature": temperature,
        "alpha": alpha,
        "augment": augment,
        "checkpoint": checkpoint,
        "time_limit": time_limit,
        "threads": threads,
        "seed": seed,
        "device": device,
    }
    _deliver(
        lambda track: onnxshrink.distill(teacher, student, progress=track, **options),
        out,
        report,
        [teacher, student],
        [data, eval_data, checkpoint],
    )


@app.command("passes")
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


def _parse_shape(text: str) -> tuple[str, tuple[int, ...]]:
    name, _, dims = text.rpartition(":")
    sizes = re.split(r"[,x]", dims.lower().strip(" []()"))
    if not name or not all(size.strip().isdecimal() for size in sizes):
        raise UsageError(f"Cannot read the input shape {text!r}. Write it as name:1,3,224,224.")
    return name, tuple(map(int, sizes))


def _deliver(
    work: Callable[[Track], Result],
    out: Path,
    report: Path | None,
    models: list[Path],
    inputs: list[Path | None],
) -> None:
    """Do the work, then write and show the result; or, past the budget, its rejected sibling."""
    from onnxshrink.files import check_writable
    from onnxshrink.report import terminal
    from onnxshrink.report.record import check_report_path

    taken = [path.resolve() for path in inputs if path is not None]
    taken += [Path(f"{model}.data").resolve() for model in models]
    check_writable(out)
    rejected = out.with_name(f"{out.name.removesuffix('.onnx')}.rejected.onnx")
    if rejected.resolve() in (model.resolve() for model in models):  # Only ``out`` may replace one.
        raise UsageError(f"A rejected result would overwrite {rejected}. Pick another output name.")
    for path in filter(None, (out, report)):
        check_writable(path)
        if path.resolve() in taken:
            raise UsageError(f"{path} is in use, and would be overwritten. Pick another name.")
        taken.append(path.resolve())
    if report is not None:
        check_report_path(report)
    rejection = None
    with terminal.progress_bars() as track:
        try:
            result = work(track)
        except BudgetError as error:
            result, rejection, out = error.result, error, rejected
    if rank() != 0:  # Under torchrun one process writes, and gives the exit code.
        return
    if report is not None:
        result.report.save(report)
    result.save(out)
    terminal.show_report(result.report, out)
    if rejection is not None:
        terminal.show_error(f"{rejection} The rejected model is {out}.")
        raise typer.Exit(EXIT_BUDGET)


def main() -> None:
    # Like Ctrl-C, a polite kill unwinds, so that no scratch file stays behind.
    signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))
    try:
        app(prog_name="onnxshrink")
    except InputError as error:
        from onnxshrink.report import terminal

        terminal.show_error(str(error))
        sys.exit(EXIT_BAD_INPUT)
