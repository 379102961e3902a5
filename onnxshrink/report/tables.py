"""A report as tables, for the terminal and the page alike."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator
from typing import TYPE_CHECKING

from rich import box, filesize
from rich.console import RenderableType
from rich.table import Table
from rich.text import Text

if TYPE_CHECKING:
    from onnxshrink.report.record import PassRecord, Quality, Report


def plain(text: object, style: str = "") -> Text:
    """Text that stays text: no markup is read, and control characters are spelled out."""
    return Text("".join(c if c.isprintable() else ascii(c)[1:-1] for c in str(text)), style)


def table(*headers: str, rows: list[tuple[object, ...]]) -> Table:
    result = Table(box=box.SIMPLE_HEAD, pad_edge=False, show_edge=False)
    for header in headers:
        result.add_column(header, overflow="fold")
    for row in rows:
        result.add_row(*map(plain, row))
    return result


def _count(number: int) -> str:
    unit, suffix = filesize.pick_unit_and_suffix(number, ["", " k", " M", " G", " T"], 1000)
    return f"{number / unit:.4g}{suffix}"


def _gain(before: float, after: float, better: str, worse: str) -> str:
    if not before or not after:
        return ""
    return (
        f"{before / after:.2f}x {better}" if after <= before else f"{after / before:.2f}x {worse}"
    )


def _quality_line(quality: Quality) -> str:
    kind = "estimated drop" if quality.estimated else "drop"
    limit = "no limit" if quality.limit is None else f"limit {quality.limit:g}"
    samples = "synthetic" if quality.synthetic else "held-out"
    return (
        f"Quality: {kind} {quality.drop:.2f} ± {quality.uncertainty:.2f} {quality.unit} "
        f"({limit}) on {quality.samples} {samples} samples."
    )


def _effect(record: PassRecord) -> str:
    seen = len(record.changed) + len(record.untouched)
    reasons = [f"{count} {why}" for why, count in Counter(record.untouched.values()).most_common(3)]
    left = f"; left: {', '.join(reasons)}" if reasons else ""
    return f"{len(record.changed)} of {seen} layers{left}" if seen else ""


def summary(report: Report) -> Iterator[RenderableType]:
    before, after, quality = report.before, report.after, report.quality
    yield table(
        *("Pass", "Time", "Weights", "Changed"),
        rows=[
            (each.spec, f"{each.seconds:.1f} s", filesize.decimal(each.weight_bytes), _effect(each))
            for each in report.passes
        ],
    )
    yield ""
    rows: list[tuple[object, ...]] = [
        (
            "Size",
            *(filesize.decimal(side.bytes, precision=2) for side in (before, after)),
            _gain(before.bytes, after.bytes, "smaller", "larger"),
        ),
        (
            "Multiplies",
            *(_count(side.multiplies) for side in (before, after)),
            _gain(before.multiplies, after.multiplies, "fewer", "more"),
        ),
        (
            "Latency",
            *(f"{side.latency_ms:.4g} ms" for side in (before, after)),
            _gain(before.latency_ms, after.latency_ms, "faster", "slower"),
        ),
    ]
    if quality.before is not None and quality.after is not None:
        rows.append((quality.metric, f"{quality.before:.4f}", f"{quality.after:.4f}", ""))
    if quality.agreement is not None:
        rows.append(("Same answer", "100%", f"{quality.agreement:.1f}%", ""))
    yield table("", "Before", "After", "", rows=rows)
    yield ""
    yield plain(_quality_line(quality), "bold" if quality.passed else "bold red")
    yield plain(f"Metric: {quality.metric} ({quality.reason}).")
    yield plain(f"Integer kernels: {report.integer_layers} of {report.compute_layers} layers.")
    shapes = ", ".join(f"{name} {shape}" for name, shape in report.input_shapes.items())
    yield plain(f"Timed with {report.settings['threads']} thread(s) at {shapes}.")
    for note in [*(note for each in report.passes for note in each.notes), *report.notes]:
        yield plain(f"Note: {note}", "yellow")


def layer_table(record: PassRecord) -> Table:
    rows: list[tuple[object, ...]] = [*record.changed.items()]
    rows += [(name, f"left: {why}") for name, why in record.untouched.items()]
    return table("Layer", record.spec.partition(":")[0], rows=rows)
