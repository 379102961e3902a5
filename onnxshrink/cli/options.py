"""The options that several commands share."""

from collections.abc import Callable
from pathlib import Path
from typing import Annotated, Any

import typer

from onnxshrink.utils import numerals
from onnxshrink.utils.errors import UsageError


def option(text: str, metavar: str | None = None) -> Any:
    return typer.Option(help=text, metavar=metavar)


def number(text: str, metavar: str, read: Callable[[str], float] = numerals.decimal) -> Any:
    """An option that holds one number. Typer's own reading would take 0_5 for 5."""

    def parse(value: Any) -> float:
        try:
            return read(str(value))
        except ValueError as error:
            raise typer.BadParameter(f"{numerals.shown(value)}. {error}.") from None

    return typer.Option(help=text, metavar=metavar, parser=parse)


def integer(text: str, metavar: str = "N") -> Any:
    return number(text, metavar, numerals.integer)


Out = Annotated[Path, typer.Argument(metavar="OUT.onnx", help="Where the result goes.")]
DATA_HELP = "Samples: .npz, .npy, a folder of those or of images, text, or FILE.py:FUNC."
Data = Annotated[Path | None, option(DATA_HELP)]
EvalData = Annotated[Path | None, option("Test samples, in place of a part of --data.")]
Metric = Annotated[str, option("auto, a metric such as top1, or FILE.py:FUNC.", "NAME")]
MaxDrop = Annotated[str | None, option("The largest drop allowed, or off.", "X|off")]
TimeLimit = Annotated[str, option("When searches and training stop.", "TIME")]
ReportPath = Annotated[Path | None, option("Write a report: FILE.json or FILE.html.", "FILE")]
Threads = Annotated[int, integer("The threads with which latency is measured.")]
Seed = Annotated[int, integer("The same seed gives the same file.")]
Device = Annotated[str, option("Where passes that train do so.", "cpu|cuda")]
AsJson = Annotated[bool, typer.Option("--json", help="Print JSON in place of tables.")]
Everything = Annotated[bool, typer.Option("--all", help="Show every layer.")]
InputShapes = Annotated[
    list[str] | None, option("The shape to time at. Repeat per input.", "[NAME:]1,3,224,224")
]
InputSeed = Annotated[int, integer("The seed of made-up inputs.")]


def _parse_shape(text: str) -> tuple[str, tuple[int, ...]]:
    """The name, which may be empty, and the sizes."""
    name, _, dims = text.rpartition(":")
    try:
        return name, tuple(map(numerals.integer, numerals.items(dims, "x")))
    except ValueError as error:
        raise UsageError(
            f"Cannot read the input shape {numerals.shown(text)}. {error}. A shape is written as "
            "name:1,3,224,224."
        ) from None


def parse_shapes(texts: list[str] | None, model: Path) -> dict[str, tuple[int, ...]]:
    """Shapes by input. One without a name is for each unnamed input that it fits."""
    shapes = dict(map(_parse_shape, texts or ()))
    if "" not in shapes:
        return shapes
    from onnxshrink.data.signature import inputs_of
    from onnxshrink.io.models import load_model

    if sum(not _parse_shape(text)[0] for text in texts or ()) > 1:
        raise UsageError("Several input shapes need names. Write each as name:1,3,224,224.")
    shape, inputs = shapes.pop(""), inputs_of(load_model(model))
    if not (fitting := {spec.name: shape for spec in inputs if spec.fits(shape)}):
        taken = ", ".join(f"{spec.name} {spec.describe()}" for spec in inputs)
        raise UsageError(f"The shape {list(shape)} fits none of the inputs: {taken}. Check it.")
    return fitting | shapes
