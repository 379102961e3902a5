"""What ``inspect`` and ``compare`` print."""

import heapq
from collections import Counter
from collections.abc import Iterator, Sequence

from rich.console import RenderableType

from onnxshrink.report import tables, wording
from onnxshrink.report.findings import Comparison, Gap, Inspection, Reach

_LAYERS, _OPERATORS = 20, 6  # The rows shown of each table, unless all are asked for.
_NUMBERS = ("Bytes", "Multiplies", "Time", "Nodes", "Layers", "Error")


def _share(part: float, whole: float) -> str:
    return f"{100 * part / whole:.1f}%" if part else "-"


def _section(
    headers: Sequence[str], rows: Sequence[Sequence[object]], total: int = 0, what: str = ""
) -> Iterator[RenderableType]:
    """A table, unless it has no rows, and how many of ``total`` rows it leaves out."""
    if rows:
        yield ""
        yield tables.table(*headers, rows=rows, numbers=_NUMBERS)
    if total > len(rows):
        yield tables.plain(f"{what} left out: {total - len(rows)}. --all shows them.", "dim")


def inspection(found: Inspection, everything: bool) -> Iterator[RenderableType]:
    total = found.total
    time = sum(x.time_ms for x in found.layers) + sum(x.time_ms for x in found.others)
    yield tables.plain(
        f"Size {wording.size(total.bytes)}, memory after load "
        f"{wording.size(total.memory_bytes or 0)}, {wording.count(total.multiplies)} multiplies, "
        f"latency {wording.milliseconds(total.latency_ms)}.",
        "bold",
    )
    yield tables.plain(wording.timing_line(found.threads, found.input_shapes))

    def weight(size: int, time_ms: float) -> float:
        return max(size / total.bytes, time_ms / (time or 1))

    layers, others = found.layers, found.others
    if not everything:
        costs = [weight(x.bytes, x.time_ms) for x in layers]
        shown = heapq.nlargest(_LAYERS, range(len(layers)), costs.__getitem__)
        layers = [layers[place] for place in sorted(shown)]
        others = heapq.nlargest(_OPERATORS, others, lambda x: weight(x.bytes, x.time_ms))
    rows: list[tuple[object, ...]] = [
        (
            *(x.name, x.kernel or f"{x.operator} (not run)", wording.size(x.bytes)),
            *(wording.count(x.multiplies), _share(x.time_ms, time)),
        )
        for x in layers
    ]
    headers = ["Layer", "Runs as", "Bytes", "Multiplies", "Time"]
    yield from _section(headers, rows, len(found.layers), "Cheaper layers")
    rows = [(x.operator, x.nodes, wording.size(x.bytes), _share(x.time_ms, time)) for x in others]
    headers = ["Other operators", "Nodes", "Bytes", "Time"]
    yield from _section(headers, rows, len(found.others), "Cheaper operators")
    if any(each.layers or each.refused for each in found.passes):
        rows = [
            (
                *(x.name, f"{x.layers} of {len(found.layers)}"),
                *(_share(x.bytes, total.bytes), _share(x.time_ms, time), _refusals(x)),
            )
            for x in found.passes
        ]
        yield from _section(["Pass", "Layers", "Bytes", "Time", "Not for"], rows)
    else:
        yield ""
        yield tables.plain("No layer has float weights, so no lossy pass applies.")
    yield from tables.notes(found.notes)


def _refusals(reach: Reach) -> str:
    return "; ".join(f"{n}: {why}" for why, n in Counter(reach.refused.values()).most_common(2))


def comparison(found: Comparison, everything: bool) -> Iterator[RenderableType]:
    changes = wording.changes(found.before, found.after, found.quality)
    yield tables.table("", "First", "Second", "", rows=[change[:4] for change in changes])
    yield ""
    yield from tables.checks(found.quality, everything)
    yield tables.verdict(found.quality, "given")
    yield tables.plain(wording.metric_line(found.quality))
    yield tables.plain(wording.timing_line(found.threads, found.input_shapes))
    first = next((place for place, gap in enumerate(found.layers) if gap.diverges), None)
    if first is not None:
        gap = found.layers[first]
        yield tables.plain(f"First to diverge: {gap.name} ({gap.operator}, {_gap(gap)}).", "bold")
    elif found.layers:
        yield tables.plain(f"No layer diverges by more than {found.tolerance:g}%.", "bold")
    if everything or first is not None:
        start = max((first or 0) - 2, 0)
        shown = found.layers if everything else found.layers[start : start + _LAYERS // 2]
        rows = [(gap.name, gap.operator, _gap(gap)) for gap in shown]
        headers = "Layer", "Operator", "Error"
        yield from _section(headers, rows, len(found.layers), "Layers and outputs")
    yield from tables.changed_samples(found.quality, None if everything else _LAYERS // 2)
    yield from tables.notes(found.notes)


def _gap(gap: Gap) -> str:
    if gap.error is None:
        return "no counterpart"
    return f"{'rescaled, ' if gap.rescaled else ''}{gap.error:.2f}%"
