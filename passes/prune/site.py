"""The model as pruning sees it: the groups that may shrink, and why the others may not."""

from __future__ import annotations

from dataclasses import dataclass

import onnx_ir as ir

from onnxshrink.arrays import Shapes
from onnxshrink.context import Context
from onnxshrink.graph import fake
from onnxshrink.graph.channels.groups import Channels, Group
from onnxshrink.graph.edit import is_constant, is_op, name_of, other_input, sole_reader
from onnxshrink.graph.layers import Kind, Layer


@dataclass(frozen=True)
class Site:
    model: ir.Model
    shapes: Shapes
    layers: list[Layer]  #: Those that may be changed.
    channels: Channels
    groups: list[Group]  #: Those that may shrink.
    barred: dict[str, str]  #: Layers that may not be changed, with the reason.

    @classmethod
    def survey(cls, model: ir.Model, context: Context, shapes: Shapes | None = None) -> Site:
        layers, barred = context.layers(model)
        barred |= {layer.name: why for layer in layers if (why := _refusal(layer, model))}
        layers = [layer for layer in layers if layer.name not in barred]
        shapes = shapes or context.shapes(model)
        channels = Channels(model, shapes, layers)
        groups = [group for group in channels.groups if group.blocked is None]
        return cls(model, shapes, layers, channels, groups, barred)

    def reasons(self, free: str) -> dict[str, str]:
        """Why each layer keeps its outputs. ``free`` is the reason where nothing is in the way."""
        reasons = dict.fromkeys(
            (layer.name for layer in self.layers), "of a kind that is not pruned"
        )
        for group in sorted(self.channels.groups, key=lambda group: group.blocked is None):
            reasons |= dict.fromkeys((t.layer.name for t in group.writers), group.blocked or free)
        return reasons | self.barred

    def branch_ends(self) -> dict[str, Layer]:
        """The groups that are all that a residual branch's last layer reads, with that layer."""
        ends = {}
        for group in self.groups:
            tap = group.readers[0]
            plain = tap.layer.kind in (Kind.DENSE, Kind.CONV)
            if len(group.readers) == 1 and tap.share == 1 and plain:
                ends[tap.layer.output] = group.name, tap.layer
        return dict(end for value, end in ends.items() if self._skip(value) not in (None, *ends))

    def _skip(self, branch: ir.Value) -> ir.Value | None:
        """What a branch is added to, if that has the shape of the sum."""
        add = sole_reader(branch)
        if add is None or not is_op(add, "Add") or is_constant(skip := other_input(add, branch)):
            return None
        shapes = {self.shapes.get(name_of(value)) for value in (branch, skip, add.outputs[0])}
        return skip if len(shapes) == 1 else None


def _refusal(layer: Layer, model: ir.Model) -> str | None:
    if layer.node.graph is not model.graph:
        return "inside a subgraph"
    if fake.grid_of(layer.weight):
        return "already on a grid"
    if layer.shared:
        return "weight has other readers"
    return None
