"""Following the token axis from one tensor to the outputs.

Merging is sound as long as each operator treats all tokens alike, wherever they stand. Tokens may
meet only in attention and in a mean, since both can count a merged token several times.
"""

import math

import onnx_ir as ir

from onnxshrink.graph.axes import axis_routes
from onnxshrink.graph.edit import describe, is_op, name_of, required
from onnxshrink.graph.operators import RESHAPES, is_used, read_by, selected
from onnxshrink.graph.segment import reads
from onnxshrink.utils.arrays import Shapes

#: Each axis along which tokens lie, with the stride between two. An axis may hold the batch too.
type Axes = dict[int, int]

#: Attention's probabilities may pass these operators on their way to the MatMul with the values.
_KEEP_PROBABILITIES = ("Cast", "Identity", "IsNaN", "Where", "Reshape")


class Flow:
    """Where the tokens of ``start``, a ``[batch, tokens, channels]`` tensor, go.

    Tensors and nodes are recorded by name, so that the record also serves a copy of the model.
    """

    def __init__(self, model: ir.Model, start: ir.Value, shapes: Shapes) -> None:
        self.shapes = shapes
        self.batch, self.count, _ = shapes[name_of(start)]
        self.axes: dict[str, Axes] = {name_of(start): {1: 1}}
        self.leading = 0  #: So many first tokens are read by position, as a class token is.
        self.attentions: set[str] = set()  #: The Softmax nodes that work across tokens.
        self.means: set[str] = set()  #: The ReduceMean nodes that average the tokens.
        #: The Add nodes that mask attention's scores, each with the slot of its mask.
        self.masks: dict[str, int] = {}
        self.obstacle: str | None = None
        self._probabilities: set[ir.Value | None] = set()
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
        results = list(filter(is_used, node.outputs))
        seen = all(name_of(v) in self.shapes for v in (*reads(node), node.outputs[0]))
        if node.domain or not seen or (results != [node.outputs[0]] and node.op_type != "Split"):
            return False
        if self._probabilities.intersection(node.inputs):
            if node.op_type in _KEEP_PROBABILITIES:
                self._probabilities.add(node.outputs[0])
            elif node.op_type != "MatMul":
                return False
        if (axes := self._rule(node)) is not None:
            self.axes |= dict.fromkeys(map(name_of, results), axes)
        return axes is not None

    def _rule(self, node: ir.Node) -> Axes | None:
        """The token axes of a node's result, or None if a merge would change that result."""
        if node.op_type in RESHAPES and not any(map(self.of, node.inputs[1:])):
            return self._reshaped(required(node, 0), node.outputs[0])
        if (routes := axis_routes(node, self._shape)) is None:
            return None
        result: Axes = {}
        mixed = {}  # These token axes do not pass the node. The keys are (slot, axis).
        for slot, value in enumerate(node.inputs):
            for axis, stride in self.of(value).items():
                if axis in routes.get(slot, ()):
                    result[routes[slot][axis]] = stride
                else:
                    mixed[slot, axis] = stride
        for slot, route in routes.items():
            axes, shape = self.of(node.inputs[slot]), self._shape(required(node, slot))
            for axis, target in route.items():
                if target in result and shape[axis] > 1 and axes.get(axis) != result[target]:
                    return self._masked(node)  # This operand tells the positions apart.
        return self._mixing(node, result, mixed)

    def _masked(self, node: ir.Node) -> Axes | None:
        """Accept an Add of a mask to attention's scores. The mask must later prove to be zero."""
        if not is_op(node, "Add") or not read_by(node.outputs[0], "Softmax"):
            return None
        slot = 1 if self.of(node.inputs[0]) else 0
        scores = required(node, 1 - slot)
        if self.of(node.inputs[slot]) or self._shape(scores) != self._shape(node.outputs[0]):
            return None
        self.masks[name_of(node)] = slot
        return self.of(scores)

    def _mixing(
        self, node: ir.Node, result: Axes, mixed: dict[tuple[int, int], int]
    ) -> Axes | None:
        """Accept a node across which tokens meet only if it can count a merged token many times."""
        x = required(node, 0)
        shape = self._shape(x)
        match node.op_type:
            case "MatMul" if node.inputs[1] in self._probabilities:
                return None
            case "MatMul" if x in self._probabilities:
                return result if list(mixed.values()) == [1, 1] else None
            case _ if not mixed:
                return result
            case "Softmax" if len(shape) == 4 and list(mixed) == [(0, 3)]:
                self.attentions.add(name_of(node))
                self._probabilities.add(node.outputs[0])
                return self.of(x) if (shape[0], shape[3]) == (self.batch, self.count) else None
            case "ReduceMean" if shape[:-1] == (self.batch, self.count) and self.of(x) == {1: 1}:
                self.means.add(name_of(node))
                return result
            case "Gather" | "Slice":  # Only the first few tokens may be read by position.
                bounds = selected(node, len(shape)) or {}
                for slot, axis in mixed:
                    start, end = bounds.get(axis) or (0, 0)
                    if slot or shape[axis] != self.count or not 0 <= start < end <= self.count // 4:
                        return None
                    self.leading = max(self.leading, end)
                return result
        return None

    def _reshaped(self, x: ir.Value, y: ir.Value) -> Axes | None:
        """Tokens survive a reshape if all of them still lie along one axis, at even strides."""
        old, new, result = self._shape(x), self._shape(y), {}
        for axis, step in self.of(x).items():
            stride = step * math.prod(old[axis + 1 :])
            for target, size in enumerate(new):
                inner = math.prod(new[target + 1 :])
                if stride % inner == 0 and size * inner % (stride * self.count) == 0:
                    result[target] = stride // inner
        return result if len(result) == len(self.of(x)) else None
