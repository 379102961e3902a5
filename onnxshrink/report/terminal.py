"""What the command line prints."""

from __future__ import annotations

import inspect
import typing
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

from rich.console import Console, RenderableType
from rich.markup import escape
from rich.progress import Progress
from rich.text import Text

from onnxshrink.contract import Pass, option_name
from onnxshrink.progress import T, Track
from onnxshrink.ranks import rank
from onnxshrink.report import tables
from onnxshrink.report.record import Report
from onnxshrink.report.wording import printable


@contextmanager
def progress_bars() -> Iterator[Track]:
    """Bars on standard error while it is a terminal. Each vanishes when its work is done."""
    console = Console(stderr=True)
    hidden = not console.is_terminal or rank() != 0
    with Progress(console=console, transient=True, disable=hidden) as progress:

        def track(items: Sequence[T], label: str, /) -> Iterable[T]:
            task = progress.add_task(escape(printable(label)), total=len(items))
            try:
                for item in items:
                    yield item
                    progress.advance(task)
            finally:
                progress.remove_task(task)

        yield track


def show(parts: Iterable[RenderableType]) -> None:
    console = Console()
    for part in parts:
        console.print(part, soft_wrap=isinstance(part, Text))


def show_report(report: Report, out: Path) -> None:
    show([*tables.summary(report), tables.plain(f"Wrote {out} in {report.seconds:.1f} s.")])


def show_error(message: str) -> None:
    text = tables.plain("error: ", "bold red") + tables.plain(" ".join(message.split("\n")))
    Console(stderr=True).print(text, soft_wrap=True)


def show_passes(kinds: list[type[Pass]]) -> None:
    rows: list[tuple[object, ...]] = [(k.name, _help(k).partition("\n")[0]) for k in kinds]
    Console().print(tables.table("Pass", "What it does", rows=rows))


def show_pass(kind: type[Pass]) -> None:
    console = Console()
    console.print(_help(kind), markup=False, highlight=False)
    rows: list[tuple[object, ...]] = []
    for name, field in kind.model_fields.items():
        choices = [arg for arg in typing.get_args(field.annotation) if isinstance(arg, str)]
        meaning = (
            f"{field.description} One of: {', '.join(choices)}." if choices else field.description
        )
        default = "" if field.default is None else str(field.default).lower()
        rows.append((option_name(name), default, meaning))
    if rows:
        console.print("", tables.table("Option", "Default", "Meaning", rows=rows))


def _help(kind: type[Pass]) -> str:
    return inspect.cleandoc(kind.__doc__ or "")
