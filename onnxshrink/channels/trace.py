"""One sweep through the main graph, in which each node meets its rule."""

from __future__ import annotations

from collections.abc import Iterable

import onnx_ir as ir

from onnxshrink.channels import attention_rules, layer_rules, movement_rules, pointwise_rules
from onnxshrink.channels.tracer import Tracer
from onnxshrink.graph.edit import describe, name_of
from onnxshrink.graph.segment import reads
from onnxshrink.layers.layer import Layer
from onnxshrink.utils.arrays import Shapes

_RULES = layer_rules.RULES | pointwise_rules.RULES | movement_rules.RULES | attention_rules.RULES
#: Operators that keep a constant channel constant, whatever the size of the input.
_STEADY = {
    *pointwise_rules.ELEMENTWISE,
    *("BatchNormalization", "Conv", "Gemm", "MatMul"),
    *("GlobalAveragePool", "GlobalMaxPool", "MaxPool", "ReduceMean"),
    *("Concat", "Flatten", "Reshape", "Split", "Squeeze", "Transpose", "Unsqueeze"),
}


def trace(model: ir.Model, shapes: Shapes, layers: Iterable[Layer]) -> Tracer:
    """Follow the channels of ``layers``. Whatever no rule answers for is pinned."""
    tracer = Tracer(shapes, layers)
    for node in model.graph:
        weighted = (node, 1) in tracer.layers
        if weighted or any(value in tracer.labels for value in reads(node)):
            _visit(tracer, node)
    for value in model.graph.outputs:
        tracer.pin(tracer.labels.get(value), "part of the model's output")
    return tracer


def _visit(tracer: Tracer, node: ir.Node) -> None:
    key = f"{node.domain}.{node.op_type}" if node.domain else node.op_type
    used = [value for value in node.outputs if value.uses() or value.is_graph_output()]
    # A recurrent node may leave out its first output.
    first = next((value for value in node.outputs if value.name), node.outputs[0])
    tensors = [value for value in (*node.inputs, *used, first) if value is not None]
    seen = all(name_of(value) in tracer.shapes for value in tensors)
    if key in _RULES and seen and 0 not in tracer.shape(first):
        _RULES[key](tracer, node)
    reason = f"read by {describe(node)}, which cannot be narrowed"
    captured = [value for value in reads(node) if value not in node.inputs]
    skipped = [v for slot, v in enumerate(node.inputs) if v and (node, slot) not in tracer.taken]
    for value in captured + skipped:
        tracer.pin(tracer.labels.get(value), reason)
    if (labels := tracer.labels.get(first)) is None:
        return
    if key not in _STEADY:
        tracer.unsteady.append(labels)
    # A side output without labels, such as the indices of a MaxPool, would shrink unnoticed.
    if key not in attention_rules.RULES and any(value not in tracer.labels for value in used):
        tracer.pin(labels, reason)
