"""The stored form of a weight on a grid, which all of its readers share."""

from collections.abc import Callable
from dataclasses import replace
from functools import cached_property

import numpy as np
import onnx_ir as ir

from onnxshrink.backends import Backend
from onnxshrink.graph.edit import Editor, ints, name_of
from onnxshrink.layers import fake_quant, slices
from onnxshrink.lowering.packing import Packer
from onnxshrink.solve.grids import whole_blocks
from onnxshrink.utils.arrays import Array


class Stored:
    """A weight's codes, scales and zero points. Each enters the file when first asked for.

    Unless ``packed``, narrow codes keep a byte each, which is quicker to make and load.
    """

    def __init__(
        self,
        editor: Editor,
        weight: ir.Value,
        gridded: fake_quant.WeightGrid,
        backend: Backend,
        packed: bool,
    ) -> None:
        assert weight.graph is not None
        self.editor, self._graph, self._name = editor, weight.graph, name_of(weight)
        self.grid, self.layout, self._packed = gridded.grid, gridded.layout, packed
        self._backend = backend
        self._values: dict[str, ir.Value] = {}
        self._tensor = slices.map_channels(weight, self.layout, self._encode, self.grid.zero.dtype)

    def _encode(self, matrix: Array, channels: slice) -> Array:
        return slices.grid_for(self.grid, channels).encode(matrix)

    @cached_property
    def matrix(self) -> Array:
        """The codes, as ``(groups, inputs, outputs)``."""
        return self.layout.to_matrix(self._tensor)

    def once(self, suffix: str, make: Callable[[Packer], ir.Value]) -> ir.Value:
        if suffix not in self._values:
            self._values[suffix] = make(
                Packer(self.editor, self._graph, self._name + suffix, self._backend)
            )
        return self._values[suffix]

    def pack(self, packer: Packer, codes: Array, offset: int = 0) -> ir.Value:
        """Store the codes. ``offset`` is added to them first, to make them unsigned."""
        grid = self.grid
        if offset:
            codes = (codes + np.int16(offset)).astype(np.uint8)
            zero = grid.zero.astype(np.uint8)
            grid = replace(grid, zero=zero, low=grid.low + offset, high=grid.high + offset)
        return packer.codes(codes, grid) if self._packed else packer.plain(codes)

    def floats(self, suffix: str, array: Array) -> ir.Value:
        array = array.astype(np.float32)
        return self.once(suffix, lambda p: p.scales(array) if self.grid.narrow else p.plain(array))

    @property
    def codes(self) -> ir.Value:
        return self.once("_q", lambda p: self.pack(p, self._tensor))

    @property
    def scale(self) -> ir.Value:
        return self.floats("_scale", flat(self.grid.scale))

    @property
    def zero(self) -> ir.Value:
        return self.once("_zero", lambda packer: packer.plain(flat(self.grid.zero)))

    @property
    def offset(self) -> ir.Value:
        """As :attr:`zero`, but a scalar if all agree, which the product kernels take faster."""
        if np.ptp(self.grid.zero):
            return self.zero
        return self.once("_zero0", lambda packer: packer.plain(np.array(self.grid.zero.flat[0])))

    def codes_as(self, before: ir.Node, axes: tuple[int, ...]) -> ir.Value:
        """The codes with their axes in this order. onnxruntime transposes them once, at load."""
        if axes == tuple(range(len(axes))):
            return self.codes
        return self.editor.op(before, "Transpose", self.codes, perm=axes)

    def in_blocks(self, array: Array) -> Array:
        """Codes, scales or zero points as ``(channels, blocks, 1 or block)``."""
        array = whole_blocks(array, self.grid.block) if array is self.matrix else array
        rows = np.ascontiguousarray(array.transpose(0, 2, 1))
        return rows.reshape(self.layout.channels, self.grid.scale.shape[1], -1)

    def decode(self, before: ir.Node, dtype: ir.DataType, rows: ir.Value | None = None) -> ir.Value:
        """The float weight or, unless it is in blocks, some rows of it.

        Unlike DequantizeLinear, these operators are folded at load, so the reader keeps its
        fast float kernel; and a lookup decodes only the rows that it reads.
        """
        editor, grid, layout = self.editor, self.grid, self.layout

        def pick(value: ir.Value) -> ir.Value:
            return value if rows is None else editor.op(before, "Gather", value, rows)

        def spread(suffix: str, array: Array) -> ir.Value:
            if array.size == 1:
                return self.floats(suffix, array.reshape(()))
            shaped = self.in_blocks(array) if grid.block else layout.spread(array)
            return pick(self.floats(suffix, shaped))

        if grid.block:
            codes = self.once("_q", lambda packer: self.pack(packer, self.in_blocks(self.matrix)))
        else:
            codes = pick(self.codes)
        value = editor.op(before, "Cast", codes, to=ir.DataType.FLOAT)
        if grid.zero.any():
            value = editor.op(before, "Sub", value, spread("_offset", grid.zero))
        value = editor.op(before, "Mul", value, spread("_step", grid.scale))
        if grid.block and layout.fan_in % grid.block:
            value = editor.op(before, "Flatten", value)
            value = editor.op(before, "Slice", value, ints(0), ints(layout.fan_in), ints(1))
        if grid.block:
            value = editor.op(before, "Reshape", value, ints(*np.take(layout.shape, layout.axes)))
            value = editor.op(before, "Transpose", value, perm=np.argsort(layout.axes).tolist())
        if dtype != ir.DataType.FLOAT:
            value = editor.op(before, "Cast", value, to=dtype)
        return value

    def take_over(self, weight: ir.Value) -> None:
        """Replace the float weight by its decoded codes, for the nodes that still read it."""
        if weight.uses() or weight.is_graph_output():
            assert weight.const_value is not None
            decoded = self.decode(self._first_reader(), weight.const_value.dtype)
            self.editor.replace(weight, decoded)

    def _first_reader(self) -> ir.Node:
        """The first node of the graph that comes after all that unpacks this weight."""
        unpacking = {value.producer() for value in self._values.values()} - {None}
        nodes = iter(self._graph)
        while unpacking:
            unpacking.discard(next(nodes))
        return next(nodes)


def flat(array: Array) -> Array:
    return array.reshape(-1) if array.size > 1 else array.reshape(())
