"""Figures and findings as words, for the terminal, the page and the plots alike."""

import math
from collections import Counter
from typing import NamedTuple

from rich import filesize

from onnxshrink.report.record import Check, Figures, PassRecord, Quality, RunRecord

CHECK_HEADERS = "Output", "Check", "Drop", "At most", "Limit", "Unit"
_WORTH_MORE_SAMPLES = 1.05


def printable(text: object) -> str:
    """The text with control characters spelled out, so that none can act."""
    return "".join(c if c.isprintable() else ascii(c)[1:-1] for c in str(text))


def size(number: float) -> str:
    return filesize.decimal(int(number), precision=2)


def count(number: float) -> str:
    unit, suffix = filesize.pick_unit_and_suffix(int(number), ["", " k", " M", " G", " T"], 1000)
    return f"{number / unit:.4g}{suffix}"


def milliseconds(number: float) -> str:
    return f"{number:.4g} ms" if number < 1000 else f"{number:.0f} ms"


class Change(NamedTuple):
    """One figure of two models."""

    label: str
    before: str
    after: str
    gain: str = ""
    ratio: float | None = None  #: After over before, where less is better.


_COSTS = (
    ("Size", "bytes", size, "smaller", "larger"),
    ("Memory after load", "memory_bytes", size, "less", "more"),
    ("Multiplies", "multiplies", count, "fewer", "more"),
    ("Latency", "latency_ms", milliseconds, "faster", "slower"),
    ("Latency, 95th percentile", "latency_p95_ms", milliseconds, "faster", "slower"),
    ("Latency, worst", "latency_worst_ms", milliseconds, "faster", "slower"),
)


def changes(before: Figures, after: Figures, quality: Quality) -> list[Change]:
    rows = []
    for label, name, show, better, worse in _COSTS:
        old, new = getattr(before, name), getattr(after, name)
        if old and new:
            gain = f"{old / new:.2f}x {better}" if new <= old else f"{new / old:.2f}x {worse}"
            rows.append(Change(label, show(old), show(new), gain if old != new else "", new / old))
        elif old is not None and new is not None:
            rows.append(Change(label, show(old), show(new)))
    if quality.before is not None and quality.after is not None:
        rows.append(Change(quality.metric, f"{quality.before:.4f}", f"{quality.after:.4f}"))
    if quality.agreement is not None:
        rows.append(Change("Same answer", "100%", f"{quality.agreement:.1f}%"))
    return rows


def quality_line(quality: Quality, real: str = "held-out") -> str:
    kind = "estimated drop" if quality.estimated else "drop"
    limit = "no limit" if quality.limit is None else f"limit {quality.limit:g}"
    samples = "synthetic" if quality.synthetic else real
    amount = f"{kind} {quality.drop:.2f} ± {quality.uncertainty:.2f} {quality.unit}"
    if quality.bound is not None and not quality.synthetic:
        amount += f", at most {quality.bound:.2f}"
    if not math.isfinite(quality.drop):
        amount = "the outputs have other shapes, or are not finite"
    return f"Quality: {amount} ({limit}) on {quality.samples} {samples} samples."


def verdict_line(quality: Quality) -> str:
    """What the verdict goes by, and what more samples would gain. Empty without a budget."""
    if quality.limit is None or quality.bound is None:
        return ""
    if quality.synthetic or not quality.bounded:
        return "The verdict goes by the estimates."
    line = "The verdict goes by the upper bounds, at 95% confidence"
    line += f" over {quality.looks} looks." if quality.looks > 1 else "."
    if quality.headroom is not None and quality.headroom >= _WORTH_MORE_SAMPLES:
        line += f" With many more samples, a search could spend {quality.headroom:.1f}x the loss."
    return line


def check_row(check: Check) -> tuple[str, str, str, str, str, str]:
    """The cells under ``CHECK_HEADERS``."""
    what = ", ".join(filter(None, (check.name, check.part, check.condition)))
    limit = "" if check.limit is None else f"{check.limit:.3g}"
    return check.output, what, f"{check.drop:z.2f}", f"{check.bound:z.2f}", limit, check.unit


def changes_line(quality: Quality) -> str:
    shown = len(quality.changes)
    if not any(change.before for change in quality.changes):
        return "These samples changed most."
    some = f" These are the {shown} that changed most." if shown < quality.changed else ""
    return (
        f"The answers for {quality.changed} of the {quality.samples} samples changed.{some} "
        "Labels for the changed ones give the exact difference on all."
    )


def missed_budget(quality: Quality) -> str:
    failed = (x for x in quality.checks if not x.passed and x.drop == quality.drop)
    where = quality.metric
    if (check := next(failed, None)) is not None:
        where = f"{check_row(check)[1]}, of {check.output}"
    amount = f"{quality.drop:.2f}"
    if quality.bounded and quality.bound is not None:
        amount = f"up to {quality.bound:.2f}"
    return (
        f"The result misses the quality budget: {amount} {quality.unit} ({where}), where "
        f"{quality.limit:g} is allowed."
    )


def metric_line(quality: Quality) -> str:
    return f"Metric: {quality.metric} ({quality.reason})."


def timing_line(threads: int, input_shapes: dict[str, list[int]], samples: int = 1) -> str:
    shapes = ", ".join(f"{name} {shape}" for name, shape in input_shapes.items())
    where = f"on {samples} samples such as" if samples > 1 else "at"
    return f"Timed with {threads} thread(s) {where} {shapes}."


def circumstances(report: RunRecord) -> list[str]:
    early = report.early_share
    return [
        *filter(None, [verdict_line(report.quality)]),
        metric_line(report.quality),
        f"Integer kernels: {report.integer_layers} of {report.compute_layers} layers.",
        timing_line(report.settings["threads"], report.input_shapes, report.timed_samples),
        *([] if early is None else [f"The cascade answers {early:.0%} of the samples early."]),
    ]


def notes(report: RunRecord) -> list[str]:
    return [*(note for each in report.passes for note in each.notes), *report.notes]


def effect(record: PassRecord) -> str:
    seen = len(record.changed) + len(record.untouched)
    reasons = [f"{times} {why}" for why, times in Counter(record.untouched.values()).most_common(3)]
    left = f"; left: {', '.join(reasons)}" if reasons else ""
    return f"{len(record.changed)} of {seen} layers{left}" if seen else ""
