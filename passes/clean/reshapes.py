"""Simplifying the reshapes and guards with which exporters write attention.

- A computed Reshape target becomes a constant, if each size is provably a number or the input's.
- Merging the leading axes, swapping the last two and splitting again becomes one Transpose.
- ``Where(IsNaN(p), 0, p)`` goes after a Softmax whose mask is finite, as no row can be NaN.
"""

import numpy as np
import onnx_ir as ir

from onnxshrink.graph.dims import product
from onnxshrink.graph.edit import Editor, constant, ints, is_op, remove_unused, required
from onnxshrink.graph.operators import made_by, permutation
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
        node.replace_input_with(1, editor.constant(node.graph, ints(*target), "shape"))
        x.shape = x.shape or ir.Shape([dim.number for dim in before])


def _join_swap(editor: Editor, split: ir.Node, shapes: SymbolicShapes) -> bool:
    """Replace Reshape, Transpose and Reshape with one Transpose, if that is all they do."""
    swap = made_by(split.inputs[0], "Transpose")
    if swap is None or (merge := made_by(swap.inputs[0], "Reshape")) is None:
        return False
    x = required(merge, 0)
    whole, merged, result = (shapes.of(v) for v in (x, merge.outputs[0], split.outputs[0]))
    if whole is None or len(whole) < 3 or permutation(swap, 3) != (0, 2, 1):
        return False
    *lead, rows, columns = whole
    if merged != (product(lead), rows, columns) or result != (*lead, columns, rows):
        return False
    perm = [*range(len(lead)), len(lead) + 1, len(lead)]
    if earlier := made_by(x, "Transpose"):
        x, perm = required(earlier, 0), [permutation(earlier, len(perm))[axis] for axis in perm]
    editor.replace(split.outputs[0], editor.op(split, "Transpose", x, perm=perm))
    return True


def _guards_nothing(where: ir.Node) -> bool:
    """Whether this Where replaces the NaNs of a Softmax that cannot give any."""
    test, softmax = made_by(where.inputs[0], "IsNaN"), made_by(where.inputs[2], "Softmax")
    if test is None or softmax is None or test.inputs[0] is not where.inputs[2]:
        return False
    add, fill = made_by(softmax.inputs[0], "Add"), constant(where.inputs[1])
    if add is None or fill is None or fill.ndim or where.outputs[0].is_graph_output():
        return False
    if not made_by(add.inputs[0], "MatMul") or (mask := made_by(add.inputs[1], "Where")) is None:
        return False
    # In float16, the lowest number plus a score overflows.
    choices = (constant(value) for value in mask.inputs[1:])
    return all(c is not None and c.dtype == np.float32 and np.isfinite(c).all() for c in choices)
