"""Where a run has left much of a model's bytes or time as it was, and why."""

from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping

import onnx_ir as ir

from onnxshrink.core.job import Job
from onnxshrink.graph.edit import name_of
from onnxshrink.io.models import is_big
from onnxshrink.layers import cost, fake_quant
from onnxshrink.layers.exits import exits
from onnxshrink.layers.layer import layers_of
from onnxshrink.layers.node_costs import NodeCosts
from onnxshrink.pipeline.manager import Run
from onnxshrink.runtime.attribution import layer_times
from onnxshrink.utils.progress import is_past

_MUCH = 0.1  # A larger share of the original's bytes or time that is left gets a note.
_LEAST_SECONDS = 5e-4  # In a quicker model, the profiler's own time would hide the layers'.
_REASONS, _PLACES = 3, 3
_STORED_ONLY = ("weight-only", "float16")
_NO_WEIGHTS = "no float weights to compress"


def leftovers(job: Job, run: Run, size: int, seconds: float) -> Iterator[str]:
    """Notes for the report. ``size`` and ``seconds`` are the original's."""
    records = run.records[1:]
    if run.as_given or all(record.spec == "clean" for record in records):
        return
    said: defaultdict[str, list[str]] = defaultdict(list)
    reasons: dict[str, str] = {}
    for record in records:
        reasons |= record.untouched
        for name, what in record.changed.items():
            said[name].append(what)
    book = NodeCosts(run.model)

    def why(node: ir.Node, for_time: bool) -> str | None:
        """Why a node is as it was; None if a pass has made it smaller or, ``for_time``, faster."""
        if not (layers := layers_of(node)):
            return _NO_WEIGHTS
        if not (done := said.get(layers[0].name)):
            return reasons.get(layers[0].name)  # A layer without a reason was made by a pass.
        stored_only = (
            for_time and done[0].startswith(_STORED_ONLY) and not fake_quant.kernel_of(layers[0])
        )
        return done[0].partition(": ")[2] if stored_only else None

    left: Counter[tuple[str, str]] = Counter()
    for node, count in book.bytes.items():
        if not layers_of(node):
            left[_NO_WEIGHTS, node.op_type] += count
        elif reason := why(node, for_time=False):
            left[reason, name_of(node)] += count
    yield from _note("bytes", {key: count / size for key, count in left.items()})
    if exits(run.model):  # No one sample shows where a cascade's time goes.
        return
    if seconds < _LEAST_SECONDS or is_big(run.model) or is_past(job.deadline):
        return
    twins = {name_of(node): node for node in run.lowered.graph.all_nodes()}
    found = {twins[name_of(x)]: x for x in book.layers if name_of(x) and name_of(x) in twins}
    times = layer_times(run.lowered, dict.fromkeys(found, 1), job.feed, job.settings.threads)
    spent: defaultdict[tuple[str, str], float] = defaultdict(float)
    for twin, taken in times.layers.items():
        if times.kernels[twin] not in cost.INTEGER_KERNELS and (reason := why(found[twin], True)):
            spent[reason, name_of(twin)] += taken / seconds
    for other in times.others:
        if other.operator not in cost.INTEGER_KERNELS:
            spent["no weights", other.operator] += other.seconds / seconds
    yield from _note("time", spent)


def _note(what: str, shares: Mapping[tuple[str, str], float]) -> Iterator[str]:
    """A note on what is left, from the ``shares`` of the whole by reason and place."""
    if (total := sum(shares.values())) <= _MUCH:
        return
    places: defaultdict[str, dict[str, float]] = defaultdict(dict)
    for (reason, place), share in sorted(shares.items(), key=lambda item: -item[1]):
        places[reason][place] = share
    parts: list[str] = []
    for reason, own in sorted(places.items(), key=lambda item: -sum(item[1].values()))[:_REASONS]:
        if (share := sum(own.values())) >= 0.01 or not parts:
            more = f" and {len(own) - _PLACES} more" if len(own) > _PLACES else ""
            parts.append(f"{min(share, 1):.0%} in {', '.join([*own][:_PLACES])}{more} ({reason})")
    yield f"Untouched: {min(total, 1):.0%} of the original's {what}. That is {'; '.join(parts)}."
