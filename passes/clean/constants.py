"""Folding constant expressions, where that does not grow the file."""

from __future__ import annotations

import math
from collections.abc import Iterable

import onnx_ir as ir
from onnxscript.optimizer import fold_constants_ir
from scipy.cluster.hierarchy import DisjointSet

from onnxshrink.graph.edit import Editor, is_constant, is_op, name_of, remove_unused
from onnxshrink.graph.opset import opset
from onnxshrink.graph.segment import ancestors, segment
from onnxshrink.runtime.session import Session

#: Bytes by which folding may grow a constant: shapes, axes and scalars.
SMALL = 256
_UNBOUNDED = 1 << 62
#: Quantized models stay as they are, for onnxruntime to fuse. The rest differ from run to run.
_NEVER = ("QuantizeLinear", "DequantizeLinear", "Bernoulli", "Multinomial", "Dropout")


def fold_constants(model: ir.Model) -> None:
    """Single nodes first, which also infers shapes; then whole expressions."""
    _fold_nodes(model)
    if _fold_expressions(model):
        _fold_nodes(model)


def _bytes(value: ir.Value) -> float:
    """Infinite if it is not known."""
    if value.const_value is not None:
        return value.const_value.nbytes
    if not isinstance(value.type, ir.TensorType):
        return math.inf
    if value.shape is None or not value.shape.is_static():
        return math.inf
    if value.dtype is None or value.dtype == ir.DataType.STRING:
        return math.inf
    return math.prod(value.shape.numpy()) * value.dtype.itemsize


def _in_numpy(value: ir.Value) -> bool:
    """Whether onnxruntime can hand it back."""
    return value.dtype is not None and value.dtype.numpy().isbuiltin == 1


def _shrinks(nodes: set[ir.Node], results: Iterable[ir.Value]) -> bool:
    """Whether the results are no larger than the constants that only these nodes read."""
    read = {value for node in nodes for value in node.inputs if value and is_constant(value)}
    freed = sum(_bytes(value) for value in read if nodes.issuperset(value.consumers()))
    sizes = (math.inf if value.is_graph_output() else _bytes(value) for value in results)
    return sum(sizes) <= freed + SMALL


def _fold_nodes(model: ir.Model) -> None:
    def should_fold(node: ir.Node) -> bool:
        # The library computes these as opset 13 defines them, whatever the model's opset.
        redefined = opset(model) < 13 and is_op(node, "Softmax", "LogSoftmax", "Hardmax")
        plain = len(node.outputs) == 1 and not redefined and not is_op(node, *_NEVER)
        return plain and _shrinks({node}, node.outputs)

    fold_constants_ir(
        model, onnx_shape_inference=True, output_size_limit=_UNBOUNDED, should_fold=should_fold
    )


def _fold_expressions(model: ir.Model) -> bool:
    """What pays only as a whole: packed weights shared out, weight norm, an unmerged adapter."""
    expressions: DisjointSet[ir.Node] = DisjointSet()
    first_reader: dict[ir.Value, ir.Node] = {}
    for node in model.graph:
        inputs = [value for value in node.inputs if value is not None]
        nested = any(a.type == ir.AttributeType.GRAPH for a in node.attributes.values())
        if node.domain or nested or is_op(node, *_NEVER) or node.op_type.startswith("Random"):
            continue
        if inputs and all(is_constant(v) or v.producer() in expressions for v in inputs):
            expressions.add(node)
            for value in inputs:
                if value.producer() or _bytes(value) > SMALL:
                    expressions.merge(
                        node, value.producer() or first_reader.setdefault(value, node)
                    )
    found: list[ir.Value] = []
    for nodes in expressions.subsets():
        results = {
            value
            for node in nodes
            for value in node.outputs
            if value.is_graph_output() or not nodes.issuperset(value.consumers())
        }
        if _shrinks(nodes, results) and all(_in_numpy(value) for value in results):
            found += results
    if not found:
        return False
    found.sort(key=name_of)
    arrays = Session(segment(model, ancestors(found), found), as_written=True).run({})
    editor = Editor(model)
    for value in found:
        editor.replace(value, editor.constant(model.graph, arrays[name_of(value)], "c"))
    remove_unused(model)
    return True
