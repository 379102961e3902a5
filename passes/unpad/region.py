"""The nodes that work on each token by itself, and so can work on packed tokens."""

import math
from collections.abc import Container, Iterable, Sequence

import onnx_ir as ir

from onnxshrink.graph.axes import Route, axis_routes
from onnxshrink.graph.edit import is_op, name_of, required
from onnxshrink.graph.operators import is_used
from onnxshrink.layers.fake_quant import QDQ_OPS

from .probes import Probe

#: The name of each node that is packed, with the slots in which it reads tokens.
type Region = dict[str, list[int]]


def routes_of(node: ir.Node, probe: Probe) -> dict[int, Route] | None:
    """As ``axis_routes``, with per-tensor quantization taken as elementwise."""
    if any(
        v is not None and name_of(v) not in probe.shapes for v in (*node.inputs, *results(node))
    ):
        return None
    if not is_op(node, *QDQ_OPS):
        return axis_routes(node, probe.shape) if name_of(node.outputs[0]) in probe.shapes else None
    if any(v is not None and math.prod(probe.shape(v)) != 1 for v in node.inputs[1:]):
        return None
    return {0: {axis: axis for axis in range(len(probe.shape(required(node, 0))))}}


def results(node: ir.Node) -> list[ir.Value]:
    """The outputs that are in use, without the scale and zero point of dynamic quantization."""
    return list(filter(is_used, node.outputs[:1] if is_op(node, *QDQ_OPS) else node.outputs))


def find_region(
    products: Iterable[ir.Node],
    barred: Container[ir.Node],
    signal: Container[ir.Value],
    probes: Sequence[Probe],
) -> Region:
    """The position-wise nodes that hang together with a product, which repays the packing."""
    region: Region = {}
    waiting, seen = list(products), set[ir.Node]()
    while waiting:
        if (node := waiting.pop()) in seen or node in barred:
            continue
        seen.add(node)
        slots, *others = (_token_slots(node, signal, probe) for probe in probes)
        if slots and all(other == slots for other in others):
            region[name_of(node)] = slots
            waiting += filter(None, (required(node, slot).producer() for slot in slots))
            waiting += (reader for value in results(node) for reader in value.consumers())
    return region


def _token_slots(node: ir.Node, signal: Container[ir.Value], probe: Probe) -> list[int]:
    """The slots in which a node reads tokens, or none if it does not treat all positions alike.

    A node that applies the mask is left out, since it must see the padded positions to clear them.
    """
    routes, slots = routes_of(node, probe), []
    if routes is None or not all(map(probe.runs_over_tokens, results(node))):
        return []
    for slot, value in enumerate(node.inputs):
        if value is None or math.prod(shape := probe.shape(value)) == 1:
            continue
        route = routes.get(slot, {})
        if value in signal:
            if (route.get(0), route.get(1)) != (0, 1) or not probe.runs_over_tokens(value):
                return []
            slots.append(slot)
        elif any(target < 2 and shape[axis] != 1 for axis, target in route.items()):
            return []
    return slots
