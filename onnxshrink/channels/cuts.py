"""The edits that remove channels. Each cut is noted while tracing and applied later.

A cut holds the *labels* of the channels that it concerns. It is applied with a mask of the same
shape, which says what stays, and which varies along exactly one axis.
"""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import onnx_ir as ir

from onnxshrink.graph.edit import Editor, assign, content, required
from onnxshrink.layers.layer import Layer
from onnxshrink.utils.arrays import Array


def varying_axes(array: Array) -> list[int]:
    """The axes along which an array is not constant."""
    long = (axis for axis, size in enumerate(array.shape) if size > 1)
    return [axis for axis in long if (array != array.take([0], axis)).any()]


def line_of(mask: Array) -> tuple[int, Array]:
    """The axis along which a mask varies, and its entries along that axis."""
    (axis,) = varying_axes(mask)
    return axis, np.moveaxis(mask, axis, 0).reshape(mask.shape[axis], -1)[:, 0]


def shrunk(size: int, mask: Array) -> int:
    """A size that is proportional to the number of channels, after the cut."""
    return size * int(mask.sum()) // mask.size


@dataclass(frozen=True, eq=False)
class Cut:
    labels: Array
    apply: Callable[[Editor, Array], None]


@dataclass(frozen=True, eq=False)
class WeightCut:
    """A cut along one axis of a layer's stored weight."""

    labels: Array
    layer: Layer
    axis: int
    reads: bool  #: Whether the layer sums over these channels, or else computes them.

    def apply(self, editor: Editor, mask: Array) -> None:
        weight = self.layer.weight
        assign(weight, content(weight).compress(mask, self.axis))
        value = required(self.layer.node, self.layer.slot)
        while (producer := value.producer()) is not None:
            value.shape, value = None, required(producer, 0)


def cut_constant(editor: Editor, mask: Array, node: ir.Node, slot: int) -> None:
    """Slice a constant operand, whose last axes line up with those of the mask."""
    array = content(required(node, slot))
    axis, line = line_of(mask)
    axis += array.ndim - mask.ndim
    if axis >= 0 and array.shape[axis] > 1:
        editor.set_constant(node, slot, array.compress(line, axis))


def cut_count(editor: Editor, mask: Array, node: ir.Node, name: str) -> None:
    """Lower an attribute that counts channels, heads or groups."""
    if (old := node.attributes.get(name)) is None:
        return
    if old.type == ir.AttributeType.INTS:
        node.attributes[name] = ir.AttrInt64s(name, [shrunk(n, mask) for n in old.as_ints()])
    else:
        node.attributes[name] = ir.AttrInt64(name, shrunk(old.as_int(), mask))


def cut_default(editor: Editor, mask: Array, node: ir.Node, slot: int) -> None:
    """Drop an optional input that only spells out its default, at the old width."""
    node.replace_input_with(slot, None)


def cut_annotation(editor: Editor, mask: Array, value: ir.Value) -> None:
    """Correct the inferred shape of a tensor."""
    if value.shape is not None:
        axis, line = line_of(mask)
        value.shape = value.shape.copy()
        size = value.shape[axis]
        value.shape[axis] = shrunk(size, line) if isinstance(size, int) else None
