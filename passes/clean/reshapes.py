"""Simplifying the plumbing with which exporters write attention.

- A computed Reshape target becomes a constant, if each size is provably a number or the input's.
- Merging the leading axes, swapping the last two and splitting again becomes one Transpose.
- ``Where(IsNaN(p), 0, p)`` goes after a Softmax whose mask is finite, as no row can be NaN.
"""

from __future__ import annotations

import numpy as np
import onnx_ir as ir

from onnxshrink.graph.dims import product
from onnxshrink.graph.edit import Editor, constant, is_op, remove_unused, required
from onnxshrink.graph.symbolic import SymbolicShapes


def simplify_reshapes(model: ir.Model) -> None:
    editor, shapes = Editor(model), SymbolicShapes(model.graph)
    for node in reversed(list(model.graph)):
        if is_op(node, "Reshape") and not _join_swap(editor, node, shapes):
            _fix_target(editor, node, shapes)
        elif is_op(node, "Where") and _guards_nothing(node):
            node.outputs[0].replace_all_uses_with(required(node, 2))
    remove_unused(model)


def _fix_target(editor: Editor, node: ir.Node, shapes: SymbolicShapes) -> None:
    x = required(node, 0)
    before, after = shapes.of(x), shapes.of(node.outputs[0])
    if before is None or after is None or required(node, 1).is_initializer():
        return
    target = [
        dim.number or (0 if before[axis : axis + 1] == (dim,) else -1)
        for axis, dim in enumerate(after)
    ]
    if -1 not in target:
        node.attributes.pop("allowzero", None)
        node.replace_input_with(1, editor.constant(node.graph, np.array(target, np.int64), "shape"))
        x.shape = x.shape or ir.Shape([dim.number for dim in before])


def _join_swap(editor: Editor, split: ir.Node, shapes: SymbolicShapes) -> bool:
    swap = required(split, 0).producer()
    if swap is None or not is_op(swap, "Transpose"):
        return False
    merge = required(swap, 0).producer()
    if merge is None or not is_op(merge, "Reshape"):
        return False
    x = required(merge, 0)
    whole, merged, result = (shapes.of(v) for v in (x, merge.outputs[0], split.outputs[0]))
    if whole is None or len(whole) < 3 or tuple(swap.attributes.get_ints("perm", ())) != (0, 2, 1):
        return False
    *lead, rows, columns = whole
    if merged != (product(lead), rows, columns) or result != (*lead, columns, rows):
        return False
    perm = [*range(len(lead)), len(lead) + 1, len(lead)]
    if (earlier := x.producer()) is not None and is_op(earlier, "Transpose"):
        first = earlier.attributes.get_ints("perm", range(len(perm))[::-1])
        x, perm = required(earlier, 0), [first[axis] for axis in perm]
    editor.replace(split.outputs[0], editor.op(split, "Transpose", x, perm=perm))
    return True


def _guards_nothing(where: ir.Node) -> bool:
    test, chances = required(where, 0).producer(), required(where, 2)
    if test is None or not is_op(test, "IsNaN") or test.inputs[0] is not chances:
        return False
    softmax, fill = chances.producer(), constant(where.inputs[1])
    if softmax is None or not is_op(softmax, "Softmax") or fill is None or fill.ndim:
        return False
    add = required(softmax, 0).producer()
    if add is None or not is_op(add, "Add") or where.outputs[0].is_graph_output():
        return False
    scores, mask = (required(add, index).producer() for index in range(2))
    if mask is None or not is_op(scores, "MatMul") or not is_op(mask, "Where"):
        return False
    # In float16, the lowest number plus a score overflows.
    choices = (constant(value) for value in mask.inputs[1:])
    return all(c is not None and c.dtype == np.float32 and np.isfinite(c).all() for c in choices)
