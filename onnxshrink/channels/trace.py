"""Following channels through the main graph, by applying each node's rule in order."""

from collections.abc import Iterable

import onnx_ir as ir

from onnxshrink.channels import attention_rules, layer_rules, movement_rules, norm_rules
from onnxshrink.channels.tracer import Tracer
from onnxshrink.graph import operators as ops
from onnxshrink.graph.edit import describe, name_of
from onnxshrink.graph.segment import reads
from onnxshrink.layers.layer import Layer
from onnxshrink.utils.arrays import Shapes

_RULES = layer_rules.RULES | norm_rules.RULES | movement_rules.RULES | attention_rules.RULES
#: These operators keep a constant channel constant, whatever the size of the input.
_STEADY = {
    *(*ops.ELEMENTWISE, *ops.FUSED_GELUS, *ops.RESHAPES, "Concat", "Split", "Transpose"),
    *("BatchNormalization", "Conv", "Dropout", "Gemm", "MatMul"),
    *("GlobalAveragePool", "GlobalMaxPool", "MaxPool", "ReduceMean"),
}


def trace(model: ir.Model, shapes: Shapes, layers: Iterable[Layer]) -> Tracer:
    """Follow the channels of ``layers``. Channels that no rule handles are pinned."""
    tracer = Tracer(shapes, layers)
    for node in model.graph:
        weighted = (node, 1) in tracer.layers
        if weighted or any(value in tracer.labels for value in reads(node)):
            _visit(tracer, node)
    for value in model.graph.outputs:
        tracer.pin(tracer.labels.get(value), "part of the model's output")
    return tracer


def _visit(tracer: Tracer, node: ir.Node) -> None:
    key, used = ops.qualified(node), list(filter(ops.is_used, node.outputs))
    # A recurrent node may leave out its first output.
    first = next((value for value in node.outputs if value.name), node.outputs[0])
    tensors = [value for value in (*node.inputs, *used, first) if value is not None]
    seen = all(name_of(value) in tracer.shapes for value in tensors)
    if seen and 0 not in tracer.shape(first):
        _RULES.get(key, Tracer.pass_through)(tracer, node)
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
