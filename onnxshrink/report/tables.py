"""A report as tables for the terminal."""

from collections.abc import Container, Iterable, Iterator, Sequence
from dataclasses import replace

from rich import box
from rich.console import RenderableType
from rich.table import Table
from rich.text import Text

from onnxshrink.report import wording
from onnxshrink.report.record import Quality, RunRecord


def plain(text: object, style: str = "") -> Text:
    """Text that stays text: no markup is read, and control characters are spelled out."""
    return Text(wording.printable(text), style)


def table(*headers: str, rows: Iterable[Sequence[object]], numbers: Container[str] = ()) -> Table:
    """The columns named in ``numbers`` are set to the right, and never broken."""
    result = Table(box=box.SIMPLE_HEAD, pad_edge=False, show_edge=False, collapse_padding=True)
    for header in headers:
        if header in numbers:
            result.add_column(plain(header), justify="right", no_wrap=True)
        else:
            result.add_column(plain(header), overflow="fold")
    for row in rows:
        result.add_row(*map(plain, row))
    return result


def verdict(quality: Quality, real: str = "held-out") -> Text:
    return plain(wording.quality_line(quality, real), "bold" if quality.passed else "bold red")


def checks(quality: Quality, everything: bool = False) -> Iterator[RenderableType]:
    """Each output's own check, the one nearest its limit, and those that fail."""
    own = [x for x in quality.checks if x.name == x.metric and not x.condition]
    limited = (x for x in quality.checks if x.limit)
    nearest = max(limited, key=lambda x: x.bound / (x.limit or 1), default=None)
    shown = [x for x in quality.checks if everything or x in own or x is nearest or not x.passed]
    if len(shown) > 1:
        rows = map(wording.check_row, shown)
        yield table(*wording.CHECK_HEADERS, rows=rows, numbers=wording.CHECK_HEADERS[2:5])
        yield ""


def changed_samples(quality: Quality, most: int | None) -> Iterator[RenderableType]:
    if changes := quality.changes[:most]:
        yield ""
        yield plain(wording.changes_line(replace(quality, changes=changes)))
        rows = [(f"{x.name} {x.text}".strip(), x.output, x.before, x.after) for x in changes]
        yield table("Sample", "Output", "First", "Second", rows=rows)


def notes(texts: Iterable[str]) -> Iterator[Text]:
    return (plain(f"Note: {text}", "yellow") for text in texts)


def summary(report: RunRecord) -> Iterator[RenderableType]:
    yield table(
        *("Pass", "Time", "Weights", "Changed"),
        rows=[
            (x.spec, f"{x.seconds:.1f} s", wording.size(x.weight_bytes), wording.effect(x))
            for x in report.passes
        ],
    )
    yield ""
    changes = wording.changes(report.before, report.after, report.quality)
    yield table("", "Before", "After", "", rows=[change[:4] for change in changes])
    yield ""
    yield from checks(report.quality)
    yield verdict(report.quality)
    yield from map(plain, wording.circumstances(report))
    yield from notes(wording.notes(report))
