"""Where a model's bytes, multiplies and time go, and which passes apply to it."""

from collections import Counter
from collections.abc import Mapping, Sequence

from onnxshrink.analysis.applicable import applicable
from onnxshrink.core.job import prepare_job
from onnxshrink.core.settings import Settings
from onnxshrink.data.sources import DataSource
from onnxshrink.graph.edit import in_main_graph
from onnxshrink.io.models import ModelSource, load_model, stored_size
from onnxshrink.layers import cost, node_costs
from onnxshrink.pipeline.summary import timed_shapes
from onnxshrink.report.findings import Inspection, LayerCost, OperatorCost, Reach
from onnxshrink.report.record import Figures
from onnxshrink.runtime.attribution import Times, layer_times
from onnxshrink.runtime.environment import environment
from onnxshrink.runtime.shapes import observe_shapes
from onnxshrink.runtime.timing import latencies
from onnxshrink.utils.progress import silent


def inspect(
    model: ModelSource,
    *,
    data: DataSource | None = None,
    input_shapes: Mapping[str, Sequence[int]] | None = None,
    threads: int = 1,
    seed: int = 0,
) -> Inspection:
    """Measure a model layer by layer, on the first sample of ``data`` or on a made-up one.

    Raises:
        InputError: The model, the data or the request is at fault.
    """
    settings = Settings(max_drop="off", input_shapes=input_shapes or {}, threads=threads, seed=seed)
    original = load_model(model)
    size = stored_size(model, original)
    job = prepare_job(original, data, None, "error", settings, silent, config={}, measuring=True)
    flat = node_costs.flattened(original)
    costs, shapes = node_costs.NodeCosts(flat), observe_shapes(flat, job.feed)
    work = {node: cost.node_multiplies(node, shapes) for node in costs.layers}
    times = layer_times(flat, work, job.feed, settings.threads)
    (latency,) = latencies([original], [job.feed], settings.threads)
    notes: list[str] = []
    reasons = applicable(flat, job, notes)
    layers = [
        LayerCost(
            name=node.name or "",
            operator=node.op_type,
            kernel=times.kernels.get(node),
            bytes=costs.bytes[node],
            multiplies=work[node],
            time_ms=1000 * times.layers.get(node, 0.0),
            passes=[name for name, why in reasons.items() if why.get(node.name or "", "") is None],
        )
        for node in costs.layers
    ]
    if not all(in_main_graph(node, flat) for node in costs.layers):
        notes.append("Multiplies inside If, Loop and Scan are not counted.")
    if costs.unread_bytes:
        notes.append(f"{costs.unread_bytes} bytes of stored tensors are read by no running node.")
    return Inspection(
        total=Figures(size, sum(work.values()), 1000 * latency, times.loaded.weight_bytes),
        layers=layers,
        others=_others(costs, times),
        passes=[_reach(name, why, layers) for name, why in reasons.items()],
        input_shapes=timed_shapes(job),
        threads=settings.threads,
        notes=notes,
        environment=environment(),
    )


def _others(costs: node_costs.NodeCosts, times: Times) -> list[OperatorCost]:
    stored: Counter[str] = Counter()
    for node in set(costs.nodes).difference(costs.layers):
        stored[node.op_type] += costs.bytes[node]
    spent: dict[str, list[float]] = {operator: [] for operator in sorted(+stored)}
    for timed in times.others:
        spent.setdefault(timed.operator, []).append(1000 * timed.seconds)
    rows = [OperatorCost(op, len(each), stored[op], sum(each)) for op, each in spent.items()]
    return sorted(rows, key=lambda each: each.time_ms, reverse=True)


def _reach(name: str, reasons: dict[str, str | None], layers: list[LayerCost]) -> Reach:
    taken = [layer for layer in layers if name in layer.passes]
    return Reach(
        name=name,
        layers=len(taken),
        bytes=sum(layer.bytes for layer in taken),
        time_ms=sum(layer.time_ms for layer in taken),
        refused={layer: why for layer, why in reasons.items() if why is not None},
    )
