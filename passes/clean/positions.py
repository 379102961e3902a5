"""Computing only the positions that are read: ``f(x)[:, 0]`` becomes ``f(x[:, :1])[:, 0]``.

A Gather of one constant index, or a Slice of a few positions along one axis, moves up through

- elementwise operators, and with them written-out GELU and LayerNormalization;
- Softmax, normalisations and reductions that work along other axes;
- the rows and batch axes of MatMul and Gemm, which covers dense layers and attention's query;
- Transpose, Squeeze, Unsqueeze, and a Reshape that provably keeps the axis whole.

It stops at any other operator, at dequantized operands, and at a tensor of which anything else
is needed: another position, its shape, or all of it as an output or in a subgraph. An operand
that may or may not be broadcast stops all but the first and last positions. A selection that
would not get past a matrix product stays where it is, as do all below opset 10.
"""

from dataclasses import dataclass, field

import numpy as np
import onnx_ir as ir
from onnx_ir.passes import common

from onnxshrink.graph.edit import Editor, content, ints, is_op, remove_unused, required
from onnxshrink.graph.operators import FAR, set_argument
from onnxshrink.graph.symbolic import SymbolicShapes
from onnxshrink.io.opset import opset

from .picks import Needs, Pick, needs, selection


@dataclass
class _Plan:
    #: The part that remains of each tensor that shrinks, from the last tensor to the first.
    narrowed: dict[ir.Value, Pick] = field(default_factory=dict)
    #: What each selection, and each producer of a narrowed tensor, reads.
    reads: dict[ir.Node, Needs] = field(default_factory=dict)


def narrow_positions(model: ir.Model) -> None:
    """Move selections up in the main graph, which must be sorted."""
    if opset(model) < 10 or not any(is_op(node, "Gather", "Slice") for node in model.graph):
        return
    shapes = SymbolicShapes(model.graph)
    roots = {node: pick for node in model.graph if (pick := selection(node, shapes))}
    saving = _behind_products(_plan(model, roots, shapes))
    roots = {node: pick for node, pick in roots.items() if node.inputs[0] in saving}
    if roots:
        _apply(model, _plan(model, roots, shapes))


def _plan(model: ir.Model, roots: dict[ir.Node, Pick], shapes: SymbolicShapes) -> _Plan:
    """Sweep from the outputs to the inputs, narrowing a tensor if all its readers agree."""
    plan, whole = _Plan(), Needs()
    dead: set[ir.Node] = set()  # These nodes only compute the targets of narrowed Reshapes.

    def demands(value: ir.Value) -> set[Pick | None]:
        found: set[Pick | None] = {None} if value.is_graph_output() else set()
        for reader, index in value.uses():
            read = plan.reads.get(reader, whole)
            if reader not in dead and not (index == 1 and read.target is not None):
                found.add(read.picks.get(index))
        return found

    for node in reversed(model.graph):
        first, *others = [demands(value) for value in node.outputs] or [set()]
        if not first and not any(others):
            dead.add(node)
        elif node in roots:
            plan.reads[node] = Needs({0: roots[node]})
        elif len(first) == 1 and not any(others) and (pick := first.pop()):
            read = needs(node, pick, shapes)
            if read is not None:
                plan.narrowed[node.outputs[0]], plan.reads[node] = pick, read
    return plan


def _behind_products(plan: _Plan) -> set[ir.Value]:
    """The narrowed tensors whose narrowing reaches a matrix product, and so repays its Slices."""
    found: set[ir.Value] = set()
    for value in reversed(plan.narrowed):
        node = value.producer()
        if node is not None and (is_op(node, "MatMul", "Gemm") or found.intersection(node.inputs)):
            found.add(value)
    return found


def _apply(model: ir.Model, plan: _Plan) -> None:
    editor = Editor(model)
    cuts: dict[tuple[ir.Value, Pick], ir.Value] = {}  # Fusion needs readers to share a Slice.
    for node, read in reversed(plan.reads.items()):
        result = node.outputs[0]
        if result not in plan.narrowed:
            if node.inputs[0] in plan.narrowed:
                _retire(editor, node, read.picks[0].axis)
            continue
        for index, pick in read.picks.items():
            value = required(node, index)
            if value not in plan.narrowed:
                if (value, pick) not in cuts:
                    cuts[value, pick] = _cut(editor, node, value, pick)
                node.replace_input_with(index, cuts[value, pick])
        if read.target is not None:
            editor.set_constant(node, 1, ints(*read.target))
            node.attributes.pop("allowzero", None)
        result.shape = _narrow_shape(result.shape, plan.narrowed[result])
        for unused in node.outputs[1:]:
            unused.shape = None
    remove_unused(model)
    common.IdentityEliminationPass()(model)


def _cut(editor: Editor, reader: ir.Node, value: ir.Value, pick: Pick) -> ir.Value:
    end = np.iinfo(np.int64).max if pick.end == FAR else pick.end
    part = editor.op(reader, "Slice", value, ints(pick.start), ints(end), ints(pick.axis))
    part.type, part.shape = value.type, _narrow_shape(value.shape, pick)
    return part


def _retire(editor: Editor, node: ir.Node, axis: int) -> None:
    """Adapt a selection to an input that holds nothing but what it selects."""
    drops_axis = node.op_type == "Gather" and content(required(node, 1)).ndim == 0
    node.op_type = "Squeeze" if drops_axis else "Identity"
    node.resize_inputs(1)
    node.attributes.clear()
    if drops_axis:
        set_argument(editor, node, "axes", 1, [axis])


def _narrow_shape(shape: ir.Shape | None, pick: Pick) -> ir.Shape | None:
    if shape is None:
        return None
    size = 1 if pick.single else None
    return ir.Shape([size if axis == pick.axis else dim for axis, dim in enumerate(shape)])
