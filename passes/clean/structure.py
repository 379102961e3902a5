"""The clean-up that libraries do, set up so that it neither changes results nor grows the file."""

from __future__ import annotations

import math

import onnx_ir as ir
from onnx_ir.passes import common
from onnxscript.optimizer import fold_constants_ir

from onnxshrink.graph.edit import Editor, is_op, remove_unused

_SMALL = 256  # Bytes by which folding may grow a constant: shapes, axes and scalars.
_UNBOUNDED = 1 << 62


def simplify(model: ir.Model) -> None:
    model.ir_version = max(model.ir_version, 4)  # From here on, a weight need not be an input.
    _fix_weights(model.graph)
    common.TopologicalSortPass()(model)
    common.InlinePass()(model)
    lift = common.LiftConstantsToInitializersPass(lift_all_constants=True, size_limit=0)
    lift(model)
    common.NameFixPass()(model)
    remove_unused(model)
    # An Identity is only another name for a weight, and must not hide that it is shared.
    common.IdentityEliminationPass()(model)
    fold_constants_ir(
        model, onnx_shape_inference=True, output_size_limit=_UNBOUNDED, should_fold=_shrinks
    )
    lift(model)
    common.IdentityEliminationPass()(model)
    remove_unused(model)
    common.OutputFixPass()(model)
    common.NameFixPass()(model)
    common.RemoveUnusedOpsetsPass()(model)


def _fix_weights(graph: ir.Graph) -> None:
    """Old exporters list every weight as an input. Only a few small ones are meant as defaults."""
    listed = [value for value in graph.inputs if value.is_initializer()]
    for value in listed:
        small = value.const_value is not None and value.const_value.nbytes <= _SMALL
        if len(listed) == len(graph.initializers) or not small:
            graph.inputs.remove(value)


def _shrinks(node: ir.Node) -> bool:
    """Whether the result of a constant node is no larger than the constants that it frees."""
    if is_op(node, "QuantizeLinear", "DequantizeLinear") or len(node.outputs) != 1:
        return False  # Quantized models stay as they are, for onnxruntime to fuse.
    result = node.outputs[0]
    if result.shape is None or not result.shape.is_static() or result.dtype is None:
        return False
    if result.dtype == ir.DataType.STRING or result.is_graph_output():
        return False
    freed = sum(
        value.const_value.nbytes
        for value in set(node.inputs)
        if value is not None and value.const_value is not None and len(value.consumers()) == 1
    )
    return math.prod(result.shape.numpy()) * result.dtype.itemsize <= freed + _SMALL


def name_nodes(model: ir.Model) -> None:
    """Give each node a name that no other has, in subgraphs too. Layers go by these names."""
    editor = Editor(model)
    seen: set[str] = set()
    for node in model.graph.all_nodes():
        if not node.name or node.name in seen:
            node.name = editor.fresh(node.name or node.op_type)
        seen.add(node.name)
