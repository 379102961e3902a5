"""Patching the sizes that a graph spells out or computes.

Exporters do all kinds of arithmetic on shapes, and none of it needs to be understood: a ``Shape``
goes on reporting the old width, and whatever takes a size is given the new one.
"""

from __future__ import annotations

from collections.abc import Container, Sequence
from dataclasses import dataclass

import numpy as np
import onnx_ir as ir

from onnxshrink.channels.cuts import Cut, line_of, shrunk
from onnxshrink.graph import operators
from onnxshrink.graph.edit import Editor, constant, content, ints, is_op, operand, required
from onnxshrink.io.opset import opset
from onnxshrink.utils.arrays import Array

_BOUNDS = ("starts", "ends")  # Inputs 1 and 2 of Slice.


def integers(node: ir.Node, name: str, slot: int) -> list[int] | None:
    """A list that older opsets hold as an attribute. Empty if absent, None if it is computed."""
    return operators.integers(node, slot, list(node.attributes.get_ints(name, ())))


def _set_integers(editor: Editor, node: ir.Node, name: str, slot: int, items: list[int]) -> None:
    if (value := operand(node, slot)) is None:
        node.attributes[name] = ir.AttrInt64s(name, items)
    else:
        editor.set_constant(node, slot, np.array(items, content(value).dtype))


def _ratio(axes: range, chosen: Container[int], above: int, below: int) -> tuple[Array, Array]:
    """What to multiply and divide a shape by, to scale the chosen axes alone."""
    first, second = (ints(*(n if axis in chosen else 1 for axis in axes)) for n in (above, below))
    return first, second


@dataclass(frozen=True, eq=False)
class ShapeCut(Cut):
    """A ``Shape`` of a tensor that shrinks."""

    node: ir.Node

    def apply(self, editor: Editor, mask: Array) -> None:
        axis, line = line_of(mask)
        axes, sizes = _reported(self.node, mask.ndim), self.node.outputs[0]
        read = sizes.is_graph_output() or any(axis in _picked(n, axes) for n in sizes.consumers())
        if read and axis in axes:
            report_old_shape(editor, self.node, mask.ndim, [axis], len(line), int(line.sum()))


def report_old_shape(
    editor: Editor, shape: ir.Node, rank: int, axes: Container[int], old: int, new: int
) -> None:
    """Let a ``Shape`` go on giving the sizes from before these axes shrank from old to new."""
    sizes, (above, below) = shape.outputs[0], _ratio(_reported(shape, rank), axes, old, new)
    product = editor.op_after(shape, "Mul", sizes, above)
    restored = editor.op_after(product.producer(), "Div", product, below)
    editor.replace(sizes, restored, keep=[product.producer()])


def _reported(shape: ir.Node, rank: int) -> range:
    """The axes whose sizes a ``Shape`` gives."""
    return range(rank)[shape.attributes.get_int("start") : shape.attributes.get_int("end")]


def _picked(reader: ir.Node, axes: range) -> Sequence[int]:
    """The axes whose sizes a reader of a ``Shape`` may look at."""
    if is_op(reader, "Gather") and (indices := integers(reader, "indices", 1)):
        return [axes[index] for index in indices]
    return axes


@dataclass(frozen=True, eq=False)
class TargetCut(Cut):
    """The shape that a Reshape, Resize or Expand is asked for. The labels are its output's."""

    node: ir.Node
    slot: int
    length: int  #: Of the shape, which for Expand may leave out leading axes.
    pieces: tuple[int, ...]  #: The lengths of its parts, if a Concat computes it.

    def apply(self, editor: Editor, mask: Array) -> None:
        axis, line = line_of(mask)
        index = axis + self.length - mask.ndim
        node, target = self.node, required(self.node, self.slot)
        if index < 0:
            return
        if (sizes := constant(target)) is not None:
            editor.set_constant(node, self.slot, _patched(sizes, index, line))
            return
        if (concat := target.producer()) is not None and self.pieces:
            piece = int(np.searchsorted(np.cumsum(self.pieces), index, side="right"))
            parts: list[ir.Value | Array | None] = list(concat.inputs)
            if (sizes := constant(concat.inputs[piece])) is not None:
                parts[piece] = patched = _patched(sizes, index - sum(self.pieces[:piece]), line)
                if (patched != sizes).any():
                    node.replace_input_with(self.slot, editor.op(node, "Concat", *parts, axis=0))
                return
        above, below = _ratio(range(self.length), [index], int(line.sum()), len(line))
        if is_op(node, "Expand"):  # Its input has the width, and a size of 1 leaves that alone.
            target = editor.op(node, "Where", below > 1, np.ones(1, np.int64), target)
        else:
            target = editor.op(node, "Div", editor.op(node, "Mul", target, above), below)
        node.replace_input_with(self.slot, target)


def _patched(sizes: Array, index: int, line: Array) -> Array:
    patched = sizes.copy()
    if sizes[index] > 1:  # Less means "as the input" or "the rest".
        patched[index] = shrunk(int(sizes[index]), line)
    return patched


@dataclass(frozen=True, eq=False)
class SplitCut(Cut):
    """A Split along the channels, into parts that start at these places."""

    node: ir.Node
    starts: Array

    def apply(self, editor: Editor, mask: Array) -> None:
        sizes = np.add.reduceat(mask.astype(np.int64), self.starts)
        self.node.attributes.pop("num_outputs", None)
        if opset(editor.model) < 13:
            self.node.attributes["split"] = ir.AttrInt64s("split", sizes.tolist())
        else:
            editor.set_constant(self.node, 1, sizes)


@dataclass(frozen=True, eq=False)
class SliceCut(Cut):
    """A Slice along the channels, between constant bounds."""

    node: ir.Node
    index: int  #: Of the channel axis, in the lists of bounds.

    def apply(self, editor: Editor, mask: Array) -> None:
        for slot, name in enumerate(_BOUNDS, 1):
            bounds = integers(self.node, name, slot) or []
            bounds[self.index] = int(mask[: bounds[self.index]].sum())
            _set_integers(editor, self.node, name, slot, bounds)
