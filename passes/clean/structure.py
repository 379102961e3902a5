"""The clean-up that libraries do, set up so that it neither changes results nor grows the file."""

from __future__ import annotations

import math

import numpy as np
import onnx_ir as ir
from onnx.reference import ReferenceEvaluator
from onnx_ir.passes import common
from onnxscript.optimizer import fold_constants_ir

from onnxshrink.graph.edit import Editor, content, is_constant, is_op, name_of, remove_unused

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
    _fold(model)
    if _unpack_weights(model):
        _fold(model)
    lift(model)
    common.IdentityEliminationPass()(model)
    remove_unused(model)
    common.OutputFixPass()(model)
    common.NameFixPass()(model)
    common.RemoveUnusedOpsetsPass()(model)


def _fold(model: ir.Model) -> None:
    fold_constants_ir(
        model, onnx_shape_inference=True, output_size_limit=_UNBOUNDED, should_fold=_shrinks
    )


def _unpack_weights(model: ir.Model) -> bool:
    """Fold the Split and Slice nodes that share out one constant, such as packed Q, K and V."""
    editor, found = Editor(model), False
    for value in [v for graph in model.graphs() for v in graph.initializers.values()]:
        nodes = value.consumers()
        cuts = all(
            is_op(node, "Split", "Slice") and all(v is None or is_constant(v) for v in node.inputs)
            for node in nodes
        )
        parts = [part for node in nodes for part in node.outputs]
        if not cuts or not parts or any(part.is_graph_output() for part in parts):
            continue
        if not sum(map(_bytes, parts)) <= _bytes(value) < math.inf:
            continue
        for node in nodes:
            feed = {name_of(v): content(v) for v in node.inputs if v is not None}
            evaluator = ReferenceEvaluator(ir.serde.serialize_node(node), dict(model.opset_imports))
            for part, array in zip(node.outputs, evaluator.run(None, feed), strict=True):
                part.replace_all_uses_with(
                    editor.constant(node.graph, np.array(array), name_of(value))
                )
            editor.remove(node)
        found = True
    return found


def _bytes(value: ir.Value) -> float:
    """Infinite if it is not known."""
    if value.shape is None or not value.shape.is_static():
        return math.inf
    if value.dtype is None or value.dtype == ir.DataType.STRING:
        return math.inf
    return math.prod(value.shape.numpy()) * value.dtype.itemsize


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
    freed = sum(
        value.const_value.nbytes
        for value in set(node.inputs)
        if value is not None and value.const_value is not None and len(value.consumers()) == 1
    )
    return not result.is_graph_output() and _bytes(result) <= freed + _SMALL


def name_nodes(model: ir.Model) -> None:
    """Give each node a name that no other has, in subgraphs too. Layers go by these names."""
    editor = Editor(model)
    seen: set[str] = set()
    for node in model.graph.all_nodes():
        if not node.name or node.name in seen:
            node.name = editor.fresh(node.name or node.op_type)
        seen.add(node.name)
