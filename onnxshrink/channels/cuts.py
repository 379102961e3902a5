"""The edits that removing channels takes. Each is noted while tracing and applied later.

A cut holds the *labels* of the channels that it concerns. It is applied with a mask of the same
shape, which says what stays, and which varies along exactly one axis.
"""

from __future__ import annotations

from abc import ABC, abstractmethod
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
    """The axis that shrinks, and the mask along it."""
    (axis,) = varying_axes(mask)
    return axis, np.moveaxis(mask, axis, 0).reshape(mask.shape[axis], -1)[:, 0]


def shrunk(size: int, mask: Array) -> int:
    """A size that is proportional to the number of channels, after the cut."""
    return size * int(mask.sum()) // mask.size


@dataclass(frozen=True, eq=False)
class Cut(ABC):
    labels: Array

    @abstractmethod
    def apply(self, editor: Editor, mask: Array) -> None: ...


@dataclass(frozen=True, eq=False)
class WeightCut(Cut):
    """One axis of a layer's stored weight."""

    layer: Layer
    axis: int
    reads: bool  #: Whether the layer sums over these channels, or else computes them.

    def apply(self, editor: Editor, mask: Array) -> None:
        weight = self.layer.weight
        assign(weight, content(weight).compress(mask, self.axis))
        value = required(self.layer.node, self.layer.slot)
        while (producer := value.producer()) is not None:
            value.shape, value = None, required(producer, 0)


@dataclass(frozen=True, eq=False)
class ConstantCut(Cut):
    """A constant operand, whose last axes line up with those of the labels."""

    node: ir.Node
    slot: int

    def apply(self, editor: Editor, mask: Array) -> None:
        array = content(required(self.node, self.slot))
        axis, line = line_of(mask)
        axis += array.ndim - mask.ndim
        if axis >= 0 and array.shape[axis] > 1:
            editor.set_constant(self.node, self.slot, array.compress(line, axis))


@dataclass(frozen=True, eq=False)
class CountCut(Cut):
    """An attribute that counts channels, heads or groups."""

    node: ir.Node
    name: str

    def apply(self, editor: Editor, mask: Array) -> None:
        attributes, name = self.node.attributes, self.name
        if (old := attributes.get(name)) is None:
            return
        if old.type == ir.AttributeType.INTS:
            attributes[name] = ir.AttrInt64s(name, [shrunk(n, mask) for n in old.as_ints()])
        else:
            attributes[name] = ir.AttrInt64(name, shrunk(old.as_int(), mask))


@dataclass(frozen=True, eq=False)
class DefaultCut(Cut):
    """An optional input that only spells out its default, at the old width."""

    node: ir.Node
    slot: int

    def apply(self, editor: Editor, mask: Array) -> None:
        self.node.replace_input_with(self.slot, None)


@dataclass(frozen=True, eq=False)
class ValueCut(Cut):
    """The inferred shape of a tensor."""

    value: ir.Value

    def apply(self, editor: Editor, mask: Array) -> None:
        if self.value.shape is not None:
            axis, line = line_of(mask)
            self.value.shape = self.value.shape.copy()
            size = self.value.shape[axis]
            self.value.shape[axis] = shrunk(size, line) if isinstance(size, int) else None
