"""The options that turn images and text into samples, for every command that takes data.

A command declares ``data``, ``eval_data`` or both as paths, and is decorated::

    @with_data
    def compare(a: Path, b: Path, data: Data = None, report: ReportPath = None) -> None:
        onnxshrink.compare(a, b, data=data)

It gains the options below, and gets in place of each path a source that is ready for the Python
API. ``files_of(data)`` lists what the sources read, which the command must not overwrite.
"""

import functools
import inspect
import os
from collections.abc import Callable
from pathlib import Path
from typing import Annotated, Any

from onnxshrink.cli.options import integer, option
from onnxshrink.data.functions import split_function
from onnxshrink.utils.errors import UsageError

_SOURCES = ("data", "eval_data")
# Each is named as the argument of ``Images`` or ``Text`` that it sets.
_IMAGES = {
    "preprocessor": (Path, "FILE", "a preprocessor_config.json, or timm's config.json."),
    "resize": (str, "N|HxW", "resize the shorter side to N, or to a height and width."),
    "crop": (str, "N|HxW", "then cut out the centre."),
    "interpolation": (str, "NAME", "bilinear, bicubic, nearest, lanczos, box or hamming."),
    "scale": (str, "X", "then multiply the pixels, 0 to 255, by this.  [default: 1/255]"),
    "mean": (str, "R,G,B", "then subtract this."),
    "std": (str, "R,G,B", "then divide by this."),
    "layout": (str, "nchw|nhwc", "where the channels go.  [default: as the model states]"),
    "channels": (str, "rgb|bgr|grey|rgba", "their order.  [default: by the input's depth]"),
    "classes": (Path, "FILE", "the subfolders' names in the model's order, as lines, CSV or JSON."),
}
_TEXT = {
    "tokenizer": (Path, "FILE", "a Hugging Face tokenizer.json."),
    "max_tokens": (int, "N", "where a line is cut.  [default: the model's length, or 128]"),
}


def with_data(command: Callable[..., None]) -> Callable[..., None]:
    """Add the options for images and text to a command, and apply them to its data."""

    @functools.wraps(command)
    def run(**arguments: Any) -> None:
        images, text = (
            {name: value for name in names if (value := arguments.pop(name, None)) is not None}
            for names in (_IMAGES, _TEXT)
        )
        paths = {name: arguments[name] for name in _SOURCES if arguments.get(name) is not None}
        command(**arguments | (_described(paths, images, text) if images or text else {}))

    added = [
        inspect.Parameter(
            name,
            inspect.Parameter.KEYWORD_ONLY,
            default=None,
            annotation=Annotated[
                kind | None, (integer if kind is int else option)(f"{group}: {text}", metavar)
            ],
        )
        for group, options in (("Images", _IMAGES), ("Text", _TEXT))
        for name, (kind, metavar, text) in options.items()
    ]
    parameters = [*inspect.signature(command, eval_str=True).parameters.values(), *added]
    run.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
    run.__annotations__ = {parameter.name: parameter.annotation for parameter in parameters}
    return run


def _described(
    paths: dict[str, Path], images: dict[str, Any], text: dict[str, Any]
) -> dict[str, Any]:
    """Each path that holds images or text, with its options. Arrays are taken as they are."""
    from onnxshrink.data.images.folder import Images, holds_images
    from onnxshrink.data.text import Text, holds_text

    sources: dict[str, Any] = {}
    for options, kind, holds, what in (
        (images, Images, holds_images, "a folder of images"),
        (text, Text, holds_text, "a text file"),
    ):
        if not options:
            continue
        names = [name for name, path in paths.items() if holds(path) or _is_missing(path)]
        if not names:
            flag = next(iter(options)).replace("_", "-")
            raise UsageError(f"--{flag} applies to {what}. Give one as --data, or leave it out.")
        sources |= {name: kind(paths[name], **options) for name in names}
    return sources


def _is_missing(path: Path) -> bool:
    """Whether nothing is at the path. Reading it then gives a clearer error than one here."""
    return not os.path.exists(path) and split_function(path) is None


def files_of(*sources: Any) -> list[Path]:
    """The files and folders that these sources read."""
    files = []
    for source in sources:
        if isinstance(source, Path):
            files.append((split_function(source) or [source])[0])
        elif source is not None:
            files += source.files
    return files
