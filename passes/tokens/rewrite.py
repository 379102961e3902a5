"""Putting merges into a model, and adapting what follows them."""

from collections.abc import Mapping

import numpy as np
import onnx_ir as ir

from onnxshrink.channels.shape_cuts import report_old_shape
from onnxshrink.graph.edit import Editor, constant, ints, is_op, name_of, remove_unused, required
from onnxshrink.graph.operators import ELEMENTWISE, NORMS
from onnxshrink.graph.segment import ancestors

from .merge import Merged, merge
from .merge_points import MergePoint, Stream


def with_merges(stream: Stream, counts: Mapping[str, int]) -> ir.Model:
    """A copy of the model in which each merge point leaves the given number of tokens."""
    rewriter = _Rewriter(stream)
    todo = {stream.points[name].tokens: (stream.points[name], n) for name, n in counts.items()}
    nodes = list(rewriter.model.graph)
    for node, following in zip(nodes, [*nodes[1:], None], strict=True):
        rewriter.adapt(node)
        if following is not None and (found := todo.get(name_of(node.outputs[0]))):
            rewriter.merge(following, *found)
    remove_unused(rewriter.model)
    return rewriter.model


class _Rewriter:
    def __init__(self, stream: Stream) -> None:
        self.model = stream.model.clone()
        self._editor, self._flow, self._doubled = Editor(self.model), stream.flow, stream.doubled
        self._values = {name_of(v): v for node in self.model.graph for v in node.outputs}
        self._state = Merged(stream.flow.count)
        self._bias: ir.Value | None = None
        #: The tensors that have lost tokens, and how many each still has.
        self._counts: dict[ir.Value | None, int] = {}

    def merge(self, before: ir.Node, point: MergePoint, count: int) -> None:
        x = self._values[point.tokens]
        uses = [use for use in x.uses() if not is_op(use.node, "Shape")]
        seen = self._as_seen(before, x, self._values[point.seen])
        merged, self._state = merge(
            self._editor, before, x, seen, self._state, self._flow.leading, count
        )
        merged.type, self._counts[merged], self._bias = x.type, count, None
        merged.shape = x.shape and ir.Shape([x.shape[0], count, x.shape[2]])
        for node, slot in uses:
            node.replace_input_with(slot, merged)

    def _as_seen(self, before: ir.Node, x: ir.Value, seen: ir.Value) -> ir.Value:
        """A copy of the normalisation between ``x`` and the next layer, or ``x`` without one."""
        nodes, copies = ancestors([seen], {name_of(x)}), {x: x}
        known = {x, None, *(node.outputs[0] for node in nodes)}
        if not all(
            is_op(node, *ELEMENTWISE, *NORMS, "ReduceMean")
            and all(value in known or constant(value) is not None for value in node.inputs)
            for node in nodes
        ):
            return x
        for node in nodes:
            inputs = [copies[v] if v and v in copies else constant(v) for v in node.inputs]
            copies[node.outputs[0]] = self._editor.op(
                before, node.op_type, *inputs, **node.attributes
            )
        return copies[seen]

    def adapt(self, node: ir.Node) -> None:
        """Let a node work on as many tokens as are left."""
        flow, editor, name, sizes = self._flow, self._editor, name_of(node), self._state.sizes
        if sizes is None or self._counts.keys().isdisjoint(node.inputs):
            return
        x = required(node, 0)
        if node.op_type == "Shape":  # Numbers derived from it, like attention's scale, must stay.
            rank = len(flow.shapes[name_of(x)])
            report_old_shape(editor, node, rank, flow.of(x), flow.count, self._counts[x])
        elif node.op_type == "Reshape":
            self._retarget(node)
        elif name in flow.masks:
            scores = required(node, 1 - flow.masks[name])
            node.outputs[0].replace_all_uses_with(scores)
        elif name in flow.attentions:  # A token draws the attention of all that it stands for.
            if self._bias is None:
                logs = editor.op(node, "Log", sizes)
                self._bias = editor.op(node, "Reshape", logs, ints(0, 1, 1, -1))
            node.replace_input_with(0, editor.op(node, "Add", x, self._bias))
        elif name in flow.means:
            share = np.array(self._state.count / flow.count, np.float32)
            weights = editor.op(node, "Mul", sizes, share)
            node.replace_input_with(0, editor.op(node, "Mul", x, weights))
        for value in filter(flow.of, node.outputs):
            self._counts[value] = self._state.count
            if value.shape is not None:
                value.shape = ir.Shape(
                    self._shrunk(size) if axis in flow.of(value) else size
                    for axis, size in enumerate(value.shape)
                )

    def _shrunk(self, size: int | ir.SymbolicDim) -> int | None:
        return size // self._flow.count * self._state.count if isinstance(size, int) else None

    def _retarget(self, node: ir.Node) -> None:
        """Give a Reshape a constant target: 0 copies a size, and -1 varies with the batch."""

        def sizes(value: ir.Value) -> list[tuple[int, int, bool]]:
            name = name_of(value)
            if name not in self._flow.shapes:  # A merge made this tensor after the trace.
                return []
            both = enumerate(zip(self._flow.shapes[name], self._doubled[name], strict=True))
            return [(one, two, axis in self._flow.of(value)) for axis, (one, two) in both]

        old, target = sizes(required(node, 0)), []
        for axis, size in enumerate(sizes(node.outputs[0])):
            one, two, tokens = size
            if old[axis : axis + 1] == [size] and (tokens or axis == 0):
                target.append(0)
            elif one != two:
                target.append(-1)
            else:
                target.append((self._shrunk(one) or one) if tokens else one)
        node.attributes.pop("allowzero", None)
        self._editor.set_constant(node, 1, ints(*target))
