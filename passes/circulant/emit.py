"""Writing chains of nodes, and the tables that they read.

Tables are computed from a few numbers, which onnxruntime does once, at load. So they take no room
in the file, and no pass or trainer takes them for weights.
"""

from dataclasses import dataclass, field
from typing import Any

import numpy as np
import onnx_ir as ir

from onnxshrink.graph.edit import Editor, ints
from onnxshrink.utils.arrays import Array


@dataclass
class Emitter:
    """Adds nodes ahead of one node."""

    editor: Editor
    before: ir.Node
    _lists: dict[tuple[int, ...], ir.Value] = field(default_factory=dict)

    def __call__(self, op_type: str, *inputs: ir.Value | Array, **attributes: Any) -> ir.Value:
        return self.editor.op(self.before, op_type, *inputs, **attributes)

    def ints(self, *numbers: int) -> ir.Value:
        if numbers not in self._lists:
            self._lists[numbers] = self.editor.constant(self.before.graph, ints(*numbers), "c")
        return self._lists[numbers]

    def reshape(self, x: ir.Value, *shape: int) -> ir.Value:
        return self("Reshape", x, self.ints(*shape))

    def cast(self, x: ir.Value, source: ir.DataType, target: ir.DataType) -> ir.Value:
        return x if source == target else self("Cast", x, to=target)

    def resize(self, x: ir.Value, axis: int, rank: int, old: int, new: int) -> ir.Value:
        """Cut the end of an axis off, or fill it up with zeros."""
        if new < old:
            return self("Slice", x, self.ints(0), self.ints(new), self.ints(axis))
        pads = [0] * (2 * rank)
        pads[rank + axis] = new - old
        return x if new == old else self("Pad", x, self.ints(*pads))

    def count(self, start: int, stop: int, step: int = 1) -> ir.Value:
        return self("Range", *(np.array(n, np.int32) for n in (start, stop, step)))

    def modulo(self, x: ir.Value, divisor: int) -> ir.Value:
        return self("Mod", x, np.array(divisor, np.int32))

    def differences(self, rows: int, columns: int) -> ir.Value:
        """``b - a`` at ``[a, b]``."""
        across = self.count(0, columns)
        down = across if rows == columns else self.count(0, rows)
        return self("Sub", across, self.reshape(down, rows, 1))

    def lags(self, shifts: ir.Value, block: int, length: int) -> ir.Value:
        """The entries of a vector that a circulant of side ``length`` holds at these shifts.

        Its corner is the block: that needs ``length == block``, or ``length >= 2 block - 1``.
        """
        if length != block:
            reach = np.array(block - 1, np.int32)
            shifts = self("Sub", self.modulo(self("Add", shifts, reach), length), reach)
        return self.modulo(shifts, block)
