"""Selections of positions, and what an operator needs of its operands to deliver one."""

from dataclasses import dataclass, field, replace

import onnx_ir as ir

from onnxshrink.graph.axes import axis_routes, reshaped_from
from onnxshrink.graph.dims import ONE, Dims
from onnxshrink.graph.edit import is_constant, is_op, required
from onnxshrink.graph.operators import (
    AXIS_WISE,
    ELEMENTWISE,
    FAR,
    NORMS,
    SOFTMAXES,
    made_by,
    selected,
)
from onnxshrink.graph.symbolic import SymbolicShapes

_FEW = 8  # Along an axis of unknown length, at most this many positions count as few.
#: A selection moves up through these operators.
_CROSSED = (*ELEMENTWISE, *NORMS, *SOFTMAXES, *AXIS_WISE, "MatMul", "Gemm", "Reshape")


@dataclass(frozen=True)
class Pick:
    """The positions ``start:end`` along an axis."""

    axis: int
    start: int
    end: int
    #: Whether that is exactly one position on every run. A Slice can also yield none.
    single: bool

    @property
    def at_edge(self) -> bool:
        """Whether the pick leaves an axis of size 1 as it is, and so commutes with a broadcast."""
        return self.start == 0 or (self.start < 0 and self.end == FAR)


@dataclass(frozen=True)
class Needs:
    """What a node reads: a part of the inputs in ``picks``, and all of the others."""

    picks: dict[int, Pick] = field(default_factory=dict)
    #: For a Reshape, the constant that takes the place of its second input.
    target: list[int] | None = None


def selection(node: ir.Node, shapes: SymbolicShapes) -> Pick | None:
    """The few positions that a Gather or Slice reads of its first input."""
    if not is_op(node, "Gather", "Slice") or not (shape := shapes.of(node.inputs[0])):
        return None
    (axis, span), *others = (selected(node, len(shape)) or {0: None}).items()
    if others or span is None or shapes.of(node.inputs[1]) not in ((), (ONE,)):
        return None
    start, end = span[0], min(span[1], FAR)
    size = shape[axis].number
    if size is not None:
        count, most = len(range(size)[start:end]), size // 2
    elif start < 0 and end == FAR:
        count, most = -start, _FEW
    else:
        count, most = (end - start if (start < 0) == (end < 0) else 0), _FEW
    if not 0 < count <= most:
        return None
    return Pick(axis, start, end, single=is_op(node, "Gather") or (count == 1 and size is not None))


def needs(node: ir.Node, pick: Pick, shapes: SymbolicShapes) -> Needs | None:
    """What ``node`` must read to compute only ``pick`` of its result, or None if it is unproved."""
    if not is_op(node, *_CROSSED) or any(made_by(v, "DequantizeLinear") for v in node.inputs):
        return None  # A Slice behind a DequantizeLinear would cost the node its integer kernel.
    tensors = [value for value in (*node.inputs, node.outputs[0]) if value is not None]
    known = {value: shape for value in tensors if (shape := shapes.of(value)) is not None}
    if len(known) < len(set(tensors)):
        return None
    y, product = known[node.outputs[0]], is_op(node, "MatMul", "Gemm")
    if is_op(node, "Reshape"):
        return _reshape(pick, known[tensors[0]], y)
    if product and pick.axis == len(y) - 1:
        return None
    picks = {}
    for slot, route in (axis_routes(node, known.__getitem__) or {}).items():
        operand = required(node, slot)
        for axis, target in route.items():
            if target != pick.axis or (size := known[operand][axis]) == ONE:
                continue
            if size != y[target] and not pick.at_edge:
                return None  # The operand may have size 1 on some runs and the full size on others.
            if product and slot < 2 and is_constant(operand):
                return None  # A sliced weight would no longer be a layer's.
            picks[slot] = replace(pick, axis=axis)
    return Needs(picks) if picks else None


def _reshape(pick: Pick, x: Dims, y: Dims) -> Needs | None:
    if (source := reshaped_from(x, y, pick.axis)) is None:
        return None
    target = []  # In a Reshape's target, 0 copies the input's size and -1 stands for the rest.
    for axis, dim in enumerate(y):
        if axis == pick.axis:
            target.append(0 if axis == source else 1 if pick.single else -1)
        elif axis != source and x[axis : axis + 1] == (dim,):
            target.append(0)
        else:
            target.append(dim.number or -1)
    may_be_empty = not (pick.single or pick.at_edge)  # A -1 has no value in an empty tensor.
    solvable = target.count(-1) <= (target[pick.axis] == -1 or not may_be_empty)
    return Needs({0: replace(pick, axis=source)}, target) if solvable else None
