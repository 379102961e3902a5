"""Packing ``[batch, tokens, ...]`` to ``[1, real tokens, ...]`` around a region.

The rank stays, so no node of the region changes. Each way in and out is one GatherND.
"""

from collections.abc import Container
from functools import cached_property

import numpy as np
import onnx_ir as ir

from onnxshrink.data.padding import Padding
from onnxshrink.graph.edit import Editor, ints, is_op, name_of, remove_unused, required
from onnxshrink.graph.operators import FAR
from onnxshrink.lowering.heads import head_split, read_tokens_first
from onnxshrink.utils.arrays import Array, Shapes

from .region import Region, results


def packed(
    model: ir.Model, padding: Padding, region: Region, zeroed: Container[str], shapes: Shapes
) -> ir.Model:
    """A copy whose region skips padding. The ``zeroed`` outputs hold zeros at padded positions."""
    model = model.clone()
    rewriter = _Rewriter(model, padding, shapes)
    for node in list(model.graph):
        rewriter.visit(node, region.get(name_of(node), []))
    for output in list(model.graph.outputs):
        if name_of(output) in zeroed or (output in rewriter.inside and output.is_graph_output()):
            rewriter.fill(output)
    for value in rewriter.inside:
        value.shape = value.shape and ir.Shape([1, None, *value.shape[2:]])
    remove_unused(model)
    return model


class _Rewriter:
    def __init__(self, model: ir.Model, padding: Padding, shapes: Shapes) -> None:
        self._editor, self._first, self._padding = Editor(model), model.graph[0], padding
        self._mask = next(x for x in model.graph.inputs if x.name == padding.name)
        self._ranks = {
            value: len(shapes.get(name_of(value), ()))
            for node in model.graph
            for value in node.outputs
        }
        self.inside: set[ir.Value] = set()  #: The values that have become packed.
        self._packed: dict[ir.Value, ir.Value] = {}
        self._scattered: dict[ir.Value, ir.Value] = {}

    def visit(self, node: ir.Node, slots: list[int]) -> None:
        """Give a node packed tokens in these slots, and whole batches in the others."""
        for slot, value in enumerate(node.inputs):
            if slot in slots:
                node.replace_input_with(slot, self._pack(required(node, slot)))
            elif value in self.inside and is_op(node, "Shape"):
                self._restate_shape(node)
            elif value is not None and value in self.inside:
                node.replace_input_with(slot, self._scatter(value))
        self.inside.update(results(node) if slots else ())

    def fill(self, output: ir.Value) -> None:
        """Scatter an output. Its padded positions read a row of zeros, ahead of the tokens."""
        tokens, pads = self._pack(output), np.zeros(2 * self._ranks[output], np.int64)
        pads[1] = 1
        extended = self._editor.op_after(tokens.producer(), "Pad", tokens, pads)
        whole = self._editor.op_after(extended.producer(), "GatherND", extended, self._or_zero)
        self._editor.replace(output, whole, keep=output.consumers())

    def _pack(self, value: ir.Value) -> ir.Value:
        if value in self.inside:
            return value
        if value not in self._packed:
            source, operands = value.producer(), (value, self._places)
            self._packed[value] = tokens = (
                self._editor.op_after(source, "GatherND", *operands)
                if source
                else self._op("GatherND", *operands)
            )
            tokens.type = value.type
        return self._packed[value]

    def _scatter(self, value: ir.Value) -> ir.Value:
        """The whole batch. A padded position repeats the token before it, which the mask hides."""
        if value not in self._scattered:
            index = self._sources
            if self._ranks[value] == 3 and (transpose := head_split(value)) is not None:
                index = self._sources_tokens_first
                read_tokens_first(transpose)
            whole = self._editor.op_after(value.producer(), "GatherND", value, index)
            whole.type, self._scattered[value] = value.type, whole
        return self._scattered[value]

    def _restate_shape(self, node: ir.Node) -> None:
        """Answer a Shape of packed tokens without scattering them."""
        op, number = self._editor.op, node.attributes.get_int
        rest = op(node, "Slice", op(node, "Shape", node.inputs[0]), ints(2), ints(FAR))
        whole = op(node, "Concat", self._size, rest, axis=0)
        part = op(node, "Slice", whole, ints(number("start", 0)), ints(number("end", FAR)))
        self._editor.replace(node.outputs[0], part)

    def _op(self, op_type: str, *inputs: ir.Value | Array, **attributes: object) -> ir.Value:
        """A node that needs only the model's inputs, ahead of all that were there."""
        return self._editor.op(self._first, op_type, *inputs, **attributes)

    @cached_property
    def _size(self) -> ir.Value:
        return self._op("Shape", self._mask)

    @cached_property
    def _real(self) -> ir.Value:
        flags = self._op("Cast", self._mask, to=ir.DataType.BOOL)
        flags = flags if self._padding.real else self._op("Not", flags)
        return self._op("Cast", flags, to=ir.DataType.INT64)

    @cached_property
    def _computed(self) -> ir.Value:
        """Ones at real tokens and at the first of each row.

        So the packed tensor is never empty, a classifier finds its token under left padding too,
        and a padded position repeats a token of its own row.
        """
        later = self._op("Slice", self._real, ints(1), ints(FAR), ints(1))
        return self._op("Pad", later, ints(0, 1, 0, 0), np.array(1, np.int64))

    @cached_property
    def _places(self) -> ir.Value:
        """``[1, packed, 2]``: the row and position of each packed token."""
        pairs = self._op("Transpose", self._op("NonZero", self._computed), perm=(1, 0))
        return self._op("Reshape", pairs, ints(1, -1, 2))

    @cached_property
    def _counts(self) -> ir.Value:
        """``[batch, tokens]``: how many tokens are packed up to each position."""
        flat = self._op("Reshape", self._computed, ints(-1))
        return self._op("Reshape", self._op("CumSum", flat, np.array(0, np.int64)), self._size)

    def _index(self, places: ir.Value) -> ir.Value:
        """``[batch, tokens, 2]``: these places in the one row of a packed tensor."""
        return self._op("Pad", self._op("Reshape", places, ints(0, 0, 1)), ints(0, 0, 1, 0, 0, 0))

    @cached_property
    def _sources(self) -> ir.Value:
        return self._index(self._op("Sub", self._counts, np.array(1, np.int64)))

    @cached_property
    def _sources_tokens_first(self) -> ir.Value:
        return self._op("Transpose", self._sources, perm=(1, 0, 2))

    @cached_property
    def _or_zero(self) -> ir.Value:
        return self._index(self._op("Mul", self._counts, self._real))
