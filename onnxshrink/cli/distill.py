"""``onnxshrink distill``."""

from __future__ import annotations

from pathlib import Path
from typing import Annotated, Any

import typer

import onnxshrink
from onnxshrink.cli.data import files_of, with_data
from onnxshrink.cli.deliver import deliver
from onnxshrink.cli.options import (
    DATA_HELP,
    Device,
    EvalData,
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
)


@with_data
def distill(
    teacher: Annotated[Path, typer.Argument(metavar="TEACHER.onnx", help="The model to imitate.")],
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
    deliver(
        lambda track: onnxshrink.distill(teacher, student, progress=track, **options),
        out,
        report,
        [teacher, student],
        [*files_of(data, eval_data), checkpoint],
    )
