"""What ``passes`` prints."""

import inspect
import typing
from collections.abc import Iterator

from pydantic.fields import FieldInfo
from rich.console import RenderableType

from onnxshrink.contract import Pass
from onnxshrink.core.settings import option_name
from onnxshrink.pipeline import parsing
from onnxshrink.report import tables
from onnxshrink.utils.errors import UsageError


def all_passes() -> Iterator[RenderableType]:
    rows, notes = [], []
    for name in parsing.pass_names():
        try:
            rows.append((name, _help(parsing.pass_class(name))[0]))
        except UsageError as error:
            notes.append(str(error))
    yield tables.table("Pass", "What it does", rows=rows)
    yield from tables.notes(notes)


def one_pass(name: str) -> Iterator[RenderableType]:
    kind = parsing.pass_class(name)
    yield from map(tables.plain, _help(kind))
    if rows := [(option_name(key), *_described(f)) for key, f in kind.model_fields.items()]:
        yield ""
        yield tables.table("Option", "Default", "Meaning", rows=rows)


def _help(kind: type[Pass]) -> list[str]:
    return inspect.cleandoc(kind.__doc__ or "").split("\n")


def _described(field: FieldInfo) -> tuple[str, str]:
    """An option's default and its meaning."""
    default = None if field.is_required() else field.get_default(call_default_factory=True)
    meaning = field.description or ""
    kind = getattr(field.annotation, "__value__", field.annotation)  # That of a type alias.
    if choices := [arg for arg in typing.get_args(kind) if isinstance(arg, str)]:
        meaning += f" One of: {', '.join(choices)}."
    return "" if default is None else str(default).lower(), meaning.strip()
