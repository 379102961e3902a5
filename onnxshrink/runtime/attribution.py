"""Attributing the time of the nodes that onnxruntime runs to the layers in the file.

onnxruntime names a fused node, or its output, after one of the nodes in it. So a copy of the model
is run in which each name is a number in marks. A fused node also holds the ancestors of that one
which nothing else is named after.
"""

import re
from collections import defaultdict
from collections.abc import Container, Mapping
from dataclasses import dataclass

import onnx_ir as ir

from onnxshrink.layers.fake_quant import QDQ_OPS
from onnxshrink.runtime.profile import NodeTime, profile
from onnxshrink.runtime.session import Loaded
from onnxshrink.utils.arrays import Feed

_MARK = re.compile(r"<#(\d+)#>")
#: Operators that onnxruntime puts around layers and names after them, but that hold none.
_HELPERS = ("Transpose", "ReorderInput", "ReorderOutput", "Reshape", "Cast", "Split")


@dataclass(frozen=True)
class Times:
    layers: dict[ir.Node, float]  #: Seconds, with those of what is fused into each layer.
    kernels: dict[ir.Node, str]  #: The operator that each layer runs as.
    others: list[NodeTime]  #: The executed nodes that hold no layer.
    loaded: Loaded


def layer_times(model: ir.Model, work: Mapping[ir.Node, int], feed: Feed, threads: int) -> Times:
    """Time the layers in ``work``. Those that run as one node share it by their work."""
    nodes, marked = list(model.graph.all_nodes()), model.clone()
    for number, node in enumerate(marked.graph.all_nodes()):
        node.name = f"<#{number}#>"
        for place, value in enumerate(node.outputs):
            value.name = value.name and f"{node.name}{place}"
    found = profile(marked, feed, threads)

    def anchor(timed: NodeTime) -> ir.Node | None:
        marks = (_MARK.findall(name) for name in (timed.name, *timed.outputs))
        numbers = next(filter(None, marks), None)
        if numbers is None:
            return None
        node = nodes[max(map(int, numbers))]
        added = timed.operator in (*_HELPERS, *QDQ_OPS) and timed.operator != node.op_type
        return None if added else node

    anchors = [anchor(timed) for timed in found.nodes]
    named = set(anchors)
    seconds: defaultdict[ir.Node, float] = defaultdict(float)
    kernels, others = {}, []
    for timed, start in zip(found.nodes, anchors, strict=True):
        held = [] if start is None else _layers_in(start, work, named)
        total = sum(work[layer] or 1 for layer in held)
        for layer in held:
            seconds[layer] += timed.seconds * (work[layer] or 1) / total
            kernels[layer] = timed.operator
        if not held:
            others.append(timed)
    return Times(dict(seconds), kernels, others, found.loaded)


def _layers_in(
    start: ir.Node, layers: Container[ir.Node], named: Container[ir.Node | None]
) -> list[ir.Node]:
    if start in layers:
        return [start]
    seen, stack = {start}, [start]
    while stack:
        for node in stack.pop().predecessors():
            if node not in seen and node not in named:
                seen.add(node)
                stack.append(node)
    return [node for node in seen if node in layers]
