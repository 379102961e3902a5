"""Replacing single nodes with the plain operators that compute the same."""

from collections.abc import Callable, Hashable, Mapping, Sequence
from functools import cached_property
from typing import Any

import numpy as np
import onnx_ir as ir

from onnxshrink.core.context import Context
from onnxshrink.graph.edit import Editor, content, ints, is_op, name_of, operand, remove_unused
from onnxshrink.graph.meta import copy_meta
from onnxshrink.graph.operators import INPUTS_SINCE, is_used
from onnxshrink.io.opset import opset
from onnxshrink.layers.layer import layers_of
from onnxshrink.utils.arrays import Array, Shapes

from .structure import simplify

#: A rule returns a value for each output of the node, or None to leave the node as it is.
type Outputs = Sequence[ir.Value | None] | None
type Rule = Callable[[Expander, ir.Node], Outputs]


class Expander:
    """Applies rules to a model, and writes their operators ahead of the node that they replace."""

    def __init__(self, model: ir.Model, context: Context) -> None:
        self.opset = opset(model)
        self._editor, self._context = Editor(model), context
        self._made: dict[Hashable, ir.Value] = {}
        self._node: ir.Node

    def apply(self, rules: Mapping[tuple[str, str], Rule]) -> dict[str, str]:
        """Apply rules, keyed by domain and operator. Returns a line for each replaced layer."""
        model = self._editor.model
        nodes = [node for node in model.graph.all_nodes() if (node.domain, node.op_type) in rules]
        changed = {}
        for self._node in nodes:
            node, holds_weight = self._node, bool(layers_of(self._node))
            if self._replace(rules[node.domain, node.op_type](self, node)) and holds_weight:
                changed[name_of(node)] = f"{node.op_type} written as plain operators"
        remove_unused(model)  # This also drops what a rule wrote for a node that then stayed.
        if any(node.graph is None for node in nodes):
            simplify(model)
        return changed

    def _replace(self, outputs: Outputs) -> bool:
        """A node stays if it has an output that is read and that the rule does not give."""
        given = dict(zip(self._node.outputs, outputs or (), strict=False))
        pairs = [(v, given.get(v)) for v in self._node.outputs if is_used(v)]
        if any(new is None for _, new in pairs):
            return False
        for old, new in pairs:
            assert new is not None
            self._editor.replace(old, new)
        self._editor.remove(self._node)
        return True

    def op(
        self, op_type: str, *inputs: ir.Value | Array | float | None, **attributes: Any
    ) -> ir.Value:
        """A new node's output. A Python float becomes a constant of the replaced node's type."""
        operands = (
            np.array(each, self.dtype.numpy()) if isinstance(each, int | float) else each
            for each in inputs
        )
        return self._editor.op(self._node, op_type, *operands, **attributes)

    def along(self, op_type: str, x: ir.Value, axis: int, **attributes: Any) -> ir.Value:
        """An operator along one axis, which the opset takes as an attribute or as an input."""
        if self.opset < INPUTS_SINCE[op_type]:
            return self.op(op_type, x, axes=[axis], **attributes)
        return self.op(op_type, x, ints(axis), **attributes)

    def transposed(self, x: ir.Value, perm: Sequence[int]) -> ir.Value:
        return x if list(perm) == sorted(perm) else self.op("Transpose", x, perm=list(perm))

    def size(self, x: ir.Value, axis: int) -> ir.Value:
        """The length of an axis, as a scalar."""
        return self.op("Gather", self.op("Shape", x), np.array(axis, np.int64))

    def range(self, end: ir.Value) -> ir.Value:
        return self.op("Range", np.array(0, np.int64), end, np.array(1, np.int64))

    def once(self, key: Hashable, make: Callable[[], ir.Value]) -> ir.Value:
        """The result of ``make``, which is called once for each key in each graph."""
        if (key, self._node.graph) not in self._made:
            self._made[key, self._node.graph] = make()
        return self._made[key, self._node.graph]

    def part(self, weight: ir.Value, key: str, cut: Callable[[Array], Array]) -> ir.Value:
        """A constant cut from ``weight`` that inherits its names. All readers share it."""
        if (weight, key) not in self._made:
            array, hint = cut(content(weight)), f"{name_of(weight)}/{key}"
            part = self._made[weight, key] = self._editor.constant(weight.graph, array, hint)
            copy_meta(weight, part)
        return self._made[weight, key]

    @property
    def dtype(self) -> ir.DataType:
        """The type of the node's first input. Inference knows none behind a fused operator."""
        value = self._node.inputs[0]
        while value is not None and value.dtype is None and (node := value.producer()):
            if is_op(node, "Cast"):
                return ir.DataType(node.attributes.get_int("to", 0))
            value = operand(node, 1 if is_op(node, "Where") else 0)
        found = None if value is None else value.dtype
        return found if found is not None and found.is_floating_point() else ir.DataType.FLOAT

    def shape(self, value: ir.Value) -> Sequence[int | ir.SymbolicDim] | None:
        """A value's shape as one run shows it or, inside a subgraph, as it is annotated."""
        return self._observed.get(name_of(value), None if value.shape is None else value.shape.dims)

    @cached_property
    def _observed(self) -> Shapes:
        return self._context.shapes(self._editor.model)
