"""Folding constant expressions, where that does not grow the file."""

import math
from collections.abc import Iterable
from itertools import chain

import onnx_ir as ir
from onnxscript.optimizer import fold_constants_ir

from onnxshrink.graph.edit import Editor, in_main_graph, is_constant, is_op, name_of, remove_unused
from onnxshrink.graph.expressions import NEVER_FOLDED, SMALL, computing, constant_expressions
from onnxshrink.graph.paging import LARGE
from onnxshrink.io.models import is_big
from onnxshrink.io.opset import opset
from onnxshrink.runtime.session import Session

_UNBOUNDED = 1 << 62


def fold_constants(model: ir.Model) -> None:
    """Fold single nodes first, which also infers shapes, and then whole expressions."""
    _fold_nodes(model)
    if _fold_expressions(model):
        _fold_nodes(model)


def _bytes(value: ir.Value) -> float:
    """The size of a tensor, or infinity if it is not known."""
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
    """Whether onnxruntime can return the value as a NumPy array."""
    return value.dtype is not None and value.dtype.numpy().isbuiltin == 1


def _shrinks(nodes: set[ir.Node], results: Iterable[ir.Value]) -> bool:
    """Whether the results are no larger than the constants that only these nodes read."""
    read = {value for node in nodes for value in node.inputs if value and is_constant(value)}
    freed = sum(_bytes(value) for value in read if nodes.issuperset(value.consumers()))
    sizes = (math.inf if value.is_graph_output() else _bytes(value) for value in results)
    return sum(sizes) <= freed + SMALL


def _fold_nodes(model: ir.Model) -> None:
    # onnxscript keeps its results in memory, so a big model's weights wait for the next step.
    most = LARGE if is_big(model) else math.inf

    def should_fold(node: ir.Node) -> bool:
        if in_main_graph(node, model) and any(most < _bytes(value) for value in node.outputs):
            return False
        # onnxscript computes these operators as opset 13 defines them, whatever the model's opset.
        redefined = opset(model) < 13 and is_op(node, "Softmax", "LogSoftmax", "Hardmax")
        plain = len(node.outputs) == 1 and not redefined and not is_op(node, *NEVER_FOLDED)
        return plain and _shrinks({node}, node.outputs)

    fold_constants_ir(
        model, onnx_shape_inference=True, output_size_limit=_UNBOUNDED, should_fold=should_fold
    )


def _fold_expressions(model: ir.Model) -> bool:
    """Fold what shrinks only as a whole: a split of packed weights, weight norm, an adapter."""
    found = [
        results
        for nodes, results in constant_expressions(model)
        if _shrinks(nodes, results) and all(_in_numpy(value) for value in results)
    ]
    if not found:
        return False
    editor = Editor(model)
    for results in found if is_big(model) else [sorted(chain(*found), key=name_of)]:
        arrays = Session(computing(model, results), as_written=True).run({})
        for value in results:
            editor.replace(value, editor.constant(model.graph, arrays.pop(name_of(value)), "c"))
    remove_unused(model)
    return True
