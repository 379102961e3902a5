"""Lowering early exits: unsure rows are gathered, run under an If, and scattered back."""

from functools import cache

import numpy as np
import onnx_ir as ir

from onnxshrink.graph.edit import Editor, ints, is_op, name_of, remove_unused, required
from onnxshrink.graph.flow import dependents
from onnxshrink.graph.segment import ancestors
from onnxshrink.layers.exits import exits

_PRODUCTS = ("Conv", "Gemm", "MatMul", "MatMulInteger", "MatMulIntegerToFloat")
_WEIGHT_SLOTS = {"DequantizeLinear": 0} | dict.fromkeys(_PRODUCTS, 1)


def branch_at_exits(model: ir.Model) -> None:
    editor, graph = Editor(model), model.graph
    if not (found := exits(model)):
        return
    per_row = dependents(graph, graph.inputs)
    varying = dependents(graph, graph.inputs, lambda *_: True)
    gathered = set[str]()
    for where in found:
        _branch(editor, where, per_row, varying, gathered)
    _fold_weights_into_branches(editor, varying)
    remove_unused(model)


def _fold_weights_into_branches(editor: Editor, varying: set[ir.Value]) -> None:
    """Pass each shared weight through a Reshape, which onnxruntime folds into the branch at load.

    A kernel whose weight lies in an outer graph is up to a third slower, since it is not packed.
    """
    for node in [node for graph in editor.model.graph.subgraphs() for node in graph]:
        slot = _WEIGHT_SLOTS.get(node.op_type)
        weight = None if slot is None else required(node, slot)
        if slot is not None and weight and weight not in varying and weight.graph is not node.graph:
            local = editor.op(node, "Reshape", weight, editor.op(node, "Shape", weight))
            node.replace_input_with(slot, local)


def _branch(
    editor: Editor,
    where: ir.Node,
    per_row: set[ir.Value],
    varying: set[ir.Value],
    gathered: set[str],
) -> None:
    """``varying`` values depend on the inputs, and those ``per_row`` on more than their shapes.

    The ``gathered`` values bring rows into the branches of earlier exits, and must stay there.
    """
    graph, (sure, early, later) = where.graph, (required(where, slot) for slot in range(3))
    assert graph is not None
    needed = set(ancestors(graph.outputs, {name_of(later)}))
    behind = {node for node in ancestors([later], gathered) if node.graph is graph} - needed
    moved = [node for node in graph if node in behind]

    unsure = editor.op(where, "Not", editor.op(where, "Reshape", sure, ints(-1)))
    rows = editor.op(where, "Reshape", editor.op(where, "NonZero", unsure), ints(-1))
    wanted = editor.op(where, "Greater", editor.op(where, "Size", rows), np.array(0, np.int64))
    kept = editor.node(where, "Identity", [early])
    merged = editor.node(where, "ScatterND", [early, None, later])
    graph.remove([kept, merged, *moved])
    inner = ir.Graph([], merged.outputs, nodes=[*moved, merged], name=editor.fresh("unsure"))
    outer = ir.Graph([], kept.outputs, nodes=[kept], name=editor.fresh("sure"))
    first = inner[0]

    @cache
    def inside(value: ir.Value) -> ir.Value:
        """What stands for a value from ahead of the exit, for the unsure rows alone."""
        source = value.producer()
        # A DequantizeLinear is repeated, since it only fuses with a reader in its own graph.
        repeats = is_op(source, "DequantizeLinear") or (value in varying and value not in per_row)
        if source is not None and repeats:
            twin = editor.copy(first, source, [x and inside(x) for x in source.inputs])
            result = twin.outputs[value.index() or 0]
        elif value in per_row:
            result = editor.op(first, "Gather", value, rows)
            gathered.add(name_of(result))
        else:
            return value
        for kind in (per_row, varying):
            kind.update([result] if value in kind else [])
        return result

    for node in moved:
        for slot, value in enumerate(node.inputs):
            if value is not None and value.producer() not in behind:
                node.replace_input_with(slot, inside(value))
        for value in node.outputs:
            value.shape = None
    merged.replace_input_with(1, editor.op(merged, "Unsqueeze", rows, ints(1)))
    # onnxruntime gives a float Conv its fast layout only if the weight is in the same graph.
    for name, value in list(graph.initializers.items()):
        if value.uses() and all(node.graph is inner for node in value.consumers()):
            inner.register_initializer(graph.initializers.pop(name))
    for value in (*inner.outputs, *outer.outputs):
        value.type = ir.TensorType(ir.DataType.FLOAT)
    result = editor.op(where, "If", wanted, then_branch=inner, else_branch=outer)
    editor.replace(where.outputs[0], result)
    editor.remove(where)
