"""Following the token axis from one tensor to the outputs.

Merging is sound as long as each operator treats all tokens alike, wherever they stand. Tokens may
meet only in attention and in a mean, since both can count a merged token several times.
"""

from __future__ import annotations

import math
from typing import TypeAlias

import onnx_ir as ir

from onnxshrink.graph.edit import describe, is_op, name_of, required, sole_reader
from onnxshrink.graph.operators import ELEMENTWISE, NORMS, REDUCTIONS, integers, source_axes
from onnxshrink.graph.segment import reads
from onnxshrink.utils.arrays import Shapes

#: For each axis along which tokens lie, the distance between two. An axis may hold the batch too.
Axes: TypeAlias = dict[int, int]

_RESHAPES = ("Reshape", "Flatten", "Squeeze", "Unsqueeze")
_KEEP_CHANCES = ("Cast", "Identity", "IsNaN", "Where", "Reshape")


class Flow:
    """Where the tokens of ``start``, a ``[batch, tokens, channels]`` tensor, go. All by name."""

    def __init__(self, model: ir.Model, start: ir.Value, shapes: Shapes) -> None:
        self.shapes = shapes
        self.batch, self.count, _ = shapes[name_of(start)]
        self.axes: dict[str, Axes] = {name_of(start): {1: 1}}
        self.leading = 0  #: The first tokens, which are read by position, as a class token is.
        self.attentions: set[str] = set()  #: Softmax nodes over the tokens.
        self.means: set[str] = set()
        #: Add nodes ahead of a Softmax, and the slot of what they add. It must prove to be zero.
        self.masks: dict[str, int] = {}
        self.obstacle: str | None = None
        self._chances: set[ir.Value | None] = set()
        for node in model.graph:
            if any(map(self.of, reads(node))) and not self._visit(node):
                self.obstacle = f"{describe(node)} depends on the number or order of the tokens"
                return
        if any(map(self.of, model.graph.outputs)):
            self.obstacle = "an output depends on the number of tokens"

    def of(self, value: ir.Value | None) -> Axes:
        return {} if value is None else self.axes.get(name_of(value), {})

    def _shape(self, value: ir.Value) -> tuple[int, ...]:
        return self.shapes[name_of(value)]

    def _visit(self, node: ir.Node) -> bool:
        if is_op(node, "Shape"):
            return True
        results = [value for value in node.outputs if value.uses() or value.is_graph_output()]
        seen = all(name_of(v) in self.shapes for v in (*reads(node), node.outputs[0]))
        if node.domain or not seen or (results != [node.outputs[0]] and node.op_type != "Split"):
            return False
        if self._chances.intersection(node.inputs):
            if node.op_type in _KEEP_CHANCES:
                self._chances.add(node.outputs[0])
            elif node.op_type != "MatMul":
                return False
        if (axes := self._rule(node)) is not None:
            self.axes |= dict.fromkeys(map(name_of, results), axes)
        return axes is not None

    def _rule(self, node: ir.Node) -> Axes | None:
        """The token axes of the result. None if the node would notice a merge."""
        if node.op_type in ELEMENTWISE:
            return self._elementwise(node)
        if node.op_type == "MatMul":
            return self._product(node)
        if any(map(self.of, node.inputs[1:])):
            return None
        x, attributes = required(node, 0), node.attributes
        axes, shape = self.of(x), self._shape(x)
        rank = len(shape)
        match node.op_type:
            case name if name in _RESHAPES:
                return self._reshaped(axes, shape, self._shape(node.outputs[0]))
            case name if name in NORMS or name == "Gemm":
                first = 1 if name == "Gemm" else attributes.get_int("axis", -1) % rank
                others = [self._shape(v) for v in node.inputs[1 + (name == "Gemm") :] if v]
                alike = all(math.prod(s[: first - rank]) == 1 for s in others)
                return (
                    axes
                    if alike and max(axes) < first and not attributes.get_int("transA")
                    else None
                )
            case "Softmax" if attributes.get_int("axis", -1) % rank == 3 == rank - 1 and 3 in axes:
                self.attentions.add(name_of(node))
                self._chances.add(node.outputs[0])
                return axes if (shape[0], shape[3]) == (self.batch, self.count) else None
            case "Softmax" | "Split":
                axis = attributes.get_int("axis", -1 if node.op_type == "Softmax" else 0)
                return None if axis % rank in axes else axes
            case name if name == "Transpose" or name in REDUCTIONS:
                return self._moved(node, axes, shape)
            case "Gather" | "Slice":
                return self._picked(node, axes, shape)
        return None

    def _elementwise(self, node: ir.Node) -> Axes | None:
        operands = {slot: v for slot, v in enumerate(node.inputs) if v is not None}
        found = [(self._shape(value), self.of(value)) for value in operands.values()]
        axes = _broadcast(found, len(self._shape(node.outputs[0])))
        if axes is None and is_op(node, "Add") and is_op(sole_reader(node.outputs[0]), "Softmax"):
            slot = int(bool(found[0][1]))
            shape, own = found[1 - slot]
            if not found[slot][1] and shape == self._shape(node.outputs[0]):
                self.masks[name_of(node)] = slot
                return own
        return axes

    def _product(self, node: ir.Node) -> Axes | None:
        a, b = required(node, 0), required(node, 1)
        left, right = self._shape(a), self._shape(b)
        if min(len(left), len(right)) < 2 or b in self._chances:
            return None
        rows, columns = dict(self.of(a)), dict(self.of(b))
        summed = rows.pop(len(left) - 1, None), columns.pop(len(right) - 2, None)
        if summed != ((1, 1) if a in self._chances else (None, None)):
            return None
        operands = [((*left[:-1], 1), rows), ((*right[:-2], 1, right[-1]), columns)]
        return _broadcast(operands, max(len(left), len(right)))

    def _reshaped(self, axes: Axes, old: tuple[int, ...], new: tuple[int, ...]) -> Axes | None:
        result = {}
        for axis, step in axes.items():
            stride = step * math.prod(old[axis + 1 :])
            for place, size in enumerate(new):
                inner = math.prod(new[place + 1 :])
                if stride % inner == 0 and size * inner % (stride * self.count) == 0:
                    result[place] = stride // inner
        return result if len(result) == len(axes) else None

    def _moved(self, node: ir.Node, axes: Axes, shape: tuple[int, ...]) -> Axes | None:
        if (sources := source_axes(node, len(shape))) is None:
            return None
        result = {
            place: axes[at] for place, at in enumerate(sources) if at is not None and at in axes
        }
        if len(result) == len(axes):
            return result
        self.means.add(name_of(node))
        plain = len(shape) == 3 and shape[:2] == (self.batch, self.count) and axes == {1: 1}
        return result if plain and node.op_type == "ReduceMean" else None

    def _picked(self, node: ir.Node, axes: Axes, shape: tuple[int, ...]) -> Axes | None:
        starts, gather = integers(node, 1), node.op_type == "Gather"
        along = [node.attributes.get_int("axis", 0)] if gather else integers(node, 3, [0])
        if along is None or (not gather and self._shape(required(node, 1)) != (len(along),)):
            return None
        result = dict(axes)
        for index, axis in enumerate(each % len(shape) for each in along):
            if result.pop(axis, None) is None:
                continue
            ends = [start + 1 for start in starts or ()] if gather else integers(node, 2)
            if not starts or not ends or {*(integers(node, 4, [1]) or [0])} != {1}:
                return None
            first, end = (min(starts), max(ends)) if gather else (starts[index], ends[index])
            if shape[axis] != self.count or not 0 <= first < end <= self.count // 4:
                return None
            self.leading = max(self.leading, end)
        more = len(self._shape(node.outputs[0])) - len(shape)
        return {axis + more * (axis > along[0] % len(shape)): step for axis, step in result.items()}


def _broadcast(operands: list[tuple[tuple[int, ...], Axes]], rank: int) -> Axes | None:
    """None if an operand that holds no tokens along an axis still varies along it."""
    result = {
        axis + rank - len(shape): step for shape, axes in operands for axis, step in axes.items()
    }
    for shape, axes in operands:
        for axis, step in result.items():
            own = axis - rank + len(shape)
            if own >= 0 and shape[own] > 1 and axes.get(own) != step:
                return None
    return result
