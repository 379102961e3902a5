"""Selections of positions, and what an operator needs of its operands to deliver one."""

from __future__ import annotations

from dataclasses import dataclass, field, replace

import onnx_ir as ir

from onnxshrink.graph.dims import ONE, Dim, Dims, product
from onnxshrink.graph.edit import is_constant, is_op
from onnxshrink.graph.operators import (
    AXIS_WISE,
    ELEMENTWISE,
    FAR,
    NORMS,
    SOFTMAXES,
    integers,
    source_axes,
)
from onnxshrink.graph.symbolic import SymbolicShapes

_FEW = 8  # The most positions that count as few along an axis of unknown length.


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
        """Whether it leaves an axis of size 1 as it is, and so commutes with any broadcast."""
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
    gather = node.op_type == "Gather"
    starts = integers(node, 1)
    if starts is None or len(starts) != 1 or len(shapes.of(node.inputs[1]) or ()) > 1:
        return None
    ends = [starts[0] + 1 or FAR] if gather else integers(node, 2)
    axes = [node.attributes.get_int("axis", 0)] if gather else integers(node, 3, [0])
    if not ends or not axes or integers(node, 4, [1]) != [1]:
        return None
    axis, start, end = axes[0] % len(shape), starts[0], min(ends[0], FAR)
    size = shape[axis].number
    if size is not None:
        count, most = len(range(size)[start:end]), size // 2
    elif start < 0 and end == FAR:
        count, most = -start, _FEW
    else:
        count, most = (end - start if (start < 0) == (end < 0) else 0), _FEW
    if not 0 < count <= most:
        return None
    return Pick(axis, start, end, single=gather or (count == 1 and size is not None))


def needs(node: ir.Node, pick: Pick, shapes: SymbolicShapes, opset: int) -> Needs | None:
    """What ``node`` must read to compute only ``pick`` of its result. None if that is unproved."""
    if node.domain != "" or not node.inputs:
        return None
    x, y, axis = shapes.of(node.inputs[0]), shapes.of(node.outputs[0]), pick.axis
    if x is None or y is None:
        return None
    if any(v is not None and is_op(v.producer(), "DequantizeLinear") for v in node.inputs):
        return None  # A Slice in between would cost it its integer kernel.
    everything = range(len(node.inputs))
    match node.op_type:
        case name if name in ELEMENTWISE:
            return _broadcast(node, everything, pick, y, shapes)
        case name if name in NORMS and axis < node.attributes.get_int("axis", -1) % len(y):
            return _broadcast(node, everything, pick, y, shapes)
        case name if name in SOFTMAXES:
            flattens = opset < 13  # It then works on all axes from its own on.
            along = node.attributes.get_int("axis", 1 if flattens else -1) % len(y)
            return Needs({0: pick}) if axis < along or (axis > along and not flattens) else None
        case name if name in AXIS_WISE and (axes := source_axes(node, len(x))):
            source = axes[axis]
            return None if source is None else Needs({0: replace(pick, axis=source)})
        case "MatMul" if len(x) > 1 and len(shapes.of(node.inputs[1]) or ()) > 1:
            operands = range(1) if axis == len(y) - 2 else everything
            found = _broadcast(node, operands, pick, y, shapes) if axis < len(y) - 1 else None
            cuts_weight = found and any(is_constant(node.inputs[index]) for index in found.picks)
            return None if cuts_weight else found
        case "Gemm" if axis == 0 and not node.attributes.get_int("transA", 0):
            found = _broadcast(node, everything[::2], pick, y, shapes)
            return None if is_constant(node.inputs[0]) else found
        case "Reshape":
            return _reshape(pick, x, y)
    return None


def _broadcast(
    node: ir.Node, operands: range, pick: Pick, y: Dims, shapes: SymbolicShapes
) -> Needs | None:
    picks = {}
    for index in operands:
        if node.inputs[index] is None:
            continue
        shape = shapes.of(node.inputs[index])
        if shape is None:
            return None
        axis = pick.axis - len(y) + len(shape)
        if axis < 0 or shape[axis] == ONE:
            continue
        if shape[axis] != y[pick.axis] and not pick.at_edge:
            return None  # It may have size 1 on some runs and the full size on others.
        picks[index] = replace(pick, axis=axis)
    return Needs(picks) if picks else None


def _around(shape: Dims, axis: int) -> tuple[Dim, Dim, Dim]:
    return product(shape[:axis]), shape[axis], product(shape[axis + 1 :])


def _reshape(pick: Pick, x: Dims, y: Dims) -> Needs | None:
    """An axis survives if it keeps its size and the volumes before and after it.

    The whole volume stays the same, so any two of these prove the third.
    """
    wanted = _around(y, pick.axis)
    for source in range(len(x)):
        if sum(a == b for a, b in zip(_around(x, source), wanted, strict=True)) >= 2:
            break
    else:
        return None
    target = []  # In it, 0 copies the input's size and -1 stands for the rest.
    for axis, dim in enumerate(y):
        if axis == pick.axis:
            target.append(0 if axis == source else 1 if pick.single else -1)
        elif axis != source and x[axis : axis + 1] == (dim,):
            target.append(0)
        else:
            target.append(dim.number or -1)
    may_be_empty = not (pick.single or pick.at_edge)  # The rest of nothing is undefined.
    solvable = target.count(-1) <= (target[pick.axis] == -1 or not may_be_empty)
    return Needs({0: replace(pick, axis=source)}, target) if solvable else None
