"""The model as pruning sees it: the groups that may shrink, and why the others may not."""

from dataclasses import dataclass

import onnx_ir as ir

from onnxshrink.channels.groups import Channels, Group
from onnxshrink.core.context import EXCLUDED, Context
from onnxshrink.graph.edit import (
    in_main_graph,
    is_constant,
    is_op,
    name_of,
    other_input,
    sole_reader,
)
from onnxshrink.graph.segment import ancestors, reads
from onnxshrink.layers import fake_quant
from onnxshrink.layers.layer import Kind, Layer, layers_of
from onnxshrink.utils.arrays import Shapes

from ..gridding import ON_A_GRID


@dataclass(frozen=True)
class PruningAnalysis:
    model: ir.Model
    shapes: Shapes
    layers: list[Layer]  #: The layers that may be changed.
    channels: Channels
    groups: list[Group]  #: The groups that may shrink.
    barred: dict[str, str]  #: Layers that may not be changed, with the reason.

    @classmethod
    def of(cls, model: ir.Model, context: Context, shapes: Shapes | None = None) -> PruningAnalysis:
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
        return {
            group.name: tap.layer
            for group in self.groups
            for tap in group.readers
            if len(group.readers) == 1 and tap.share == 1 and self._ends_branch(tap.layer)
        }

    def _ends_branch(self, layer: Layer) -> bool:
        """Whether the layer's output is added to a tensor of its shape from which it stems."""
        add = sole_reader(layer.output)
        if layer.kind is Kind.OTHER or add is None or not is_op(add, "Add"):
            return False
        skip = other_input(add, layer.output)
        alike = self.shapes.get(name_of(skip)) == self.shapes.get(name_of(layer.output))
        if not alike:
            return False
        branch = _downstream(skip, ancestors([layer.output], {name_of(skip)}))
        held = (x for node in branch for x in layers_of(node))
        if not branch or any(self.barred.get(x.name) == EXCLUDED for x in held):
            return False
        # One run cannot show that the skip is never broadcast, unless the branch reads nothing else
        # or it has a size above one on every axis but the batch.
        others = (v for node in branch for v in reads(node) if v.producer() not in branch)
        alone = all(value is skip or is_constant(value) for value in others)
        return alone or 1 not in self.shapes[name_of(skip)][1:]


def _downstream(value: ir.Value, nodes: list[ir.Node]) -> set[ir.Node]:
    """Those of these sorted nodes that depend on ``value``."""
    found: set[ir.Node] = set()
    for node in nodes:
        if any(each is value or each.producer() in found for each in reads(node)):
            found.add(node)
    return found


def _refusal(layer: Layer, model: ir.Model) -> str | None:
    if not in_main_graph(layer.node, model):
        return "inside a subgraph"
    if fake_quant.grid_of(layer.weight):
        return ON_A_GRID
    if layer.shared:
        return "weight has other readers"
    return None
