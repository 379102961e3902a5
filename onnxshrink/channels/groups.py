"""From traced labels to groups of units, and removing some of them.

A *unit* is a set of tied channels: a hidden node, a filter, a head. A *group* is the units that
occur equally often in the same tensors, so any of them can go as long as one stays.
"""

import math
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field

import numpy as np
import onnx_ir as ir
from scipy import sparse

from onnxshrink.channels.cuts import WeightCut, varying_axes
from onnxshrink.channels.trace import trace
from onnxshrink.channels.tracer import Tracer
from onnxshrink.graph.edit import Editor, content, remove_unused
from onnxshrink.layers import cost
from onnxshrink.layers.layer import Layer
from onnxshrink.layers.recurrent import is_recurrent
from onnxshrink.utils.arrays import Array, Shapes


@dataclass(frozen=True, eq=False)
class Tap:
    """Where a group's units lie along one axis of a layer's stored weight."""

    layer: Layer
    axis: int
    places: Array  #: The positions along that axis, as one row for each unit.

    @property
    def share(self) -> float:
        """The share of the layer's weights that belongs to the group."""
        return self.places.size / self.layer.layout.shape[self.axis]

    def inputs(self) -> Array:
        """The rows of a reader's matrix that each unit feeds: a whole kernel for each position."""
        if is_recurrent(self.layer):  # Its matrix has one group for each direction.
            return self.places
        layout = self.layer.layout
        offsets = np.arange(0, layout.fan_in, layout.shape[self.axis])
        return (self.places[:, :, None] + offsets).reshape(len(self.places), -1)

    def weights(self) -> Array:
        """The weights of each unit, as a float32 row."""
        rows = np.moveaxis(content(self.layer.weight), self.axis, 0)[self.places]
        return rows.reshape(len(self.places), -1).astype(np.float32, copy=False)


@dataclass(eq=False)
class Group:
    units: Array
    name: str = ""
    writers: list[Tap] = field(default_factory=list)  #: The layers that compute the units.
    readers: list[Tap] = field(default_factory=list)  #: The layers that sum over them.
    elements: float = 0  #: How many activation elements the units account for in one run.
    normalised: bool = False  #: Whether removing a unit changes the others.
    steady: bool = True  #: Whether a unit is constant if its writers' weights are zero.
    blocked: str | None = None  #: Why no unit may go.

    @property
    def size(self) -> int:
        return len(self.units)

    @property
    def unit_width(self) -> int:
        """The channels in one unit: 1, or the size of a head."""
        return min(len(tap.places[0]) for tap in self.writers + self.readers)

    def step(self, alignment: int) -> int:
        """The number of units that make a multiple of ``alignment`` channels."""
        return alignment // math.gcd(alignment, self.unit_width)


class Channels:
    """The groups of a model's main graph, in the order in which they arise.

    Only ``layers`` are sliced: any other layer blocks the groups that it reads. Time is linear in
    the graph's size. A copy of the model gives the same groups under the same names.
    """

    def __init__(self, model: ir.Model, shapes: Shapes, layers: Iterable[Layer]) -> None:
        self._model = model
        self._tracer = tracer = trace(model, shapes, (x for x in layers if not x.shared))
        self._unit = unit = _units(tracer)
        kinds = _kinds(tracer, unit)
        self._group = kinds[unit]
        order = np.argsort(kinds, kind="stable")
        found = [Group(units) for units in _runs(order, kinds[order])]
        self._attach_layers(found)
        self._attach_facts(found)
        self.groups = sorted((g for g in found if g.writers), key=lambda g: int(g.units[0]))
        names: dict[str, int] = {}
        for group in self.groups:
            name = group.writers[0].layer.name
            names[name] = names.get(name, 0) + 1
            group.name = name if names[name] == 1 else f"{name} (part {names[name]})"
            group.blocked = group.blocked or _obstacle(group)

    def _attach_layers(self, groups: list[Group]) -> None:
        for cut in self._tracer.cuts:
            if isinstance(cut, WeightCut):
                kinds = self._group[cut.labels]
                order = np.lexsort((self._unit[cut.labels], kinds))
                for places in _runs(order, kinds[order]):
                    group = groups[kinds[places[0]]]
                    tap = Tap(cut.layer, cut.axis, places.reshape(group.size, -1))
                    (group.readers if cut.reads else group.writers).append(tap)

    def _attach_facts(self, groups: list[Group]) -> None:
        tracer = self._tracer

        def holding(labels: Array) -> list[Group]:
            return [groups[kind] for kind in np.unique(self._group[labels])]

        for labels, reason in tracer.pins:
            for group in holding(labels):
                group.blocked = group.blocked or reason
        for labels in tracer.normalised:
            for group in holding(labels):
                group.normalised = True
        for labels in tracer.unsteady:
            for group in holding(labels):
                group.steady = False
        for value, labels in tracer.labels.items():
            each = cost.elements(value, tracer.shapes) / labels.size
            for kind, count in zip(*np.unique_counts(self._group[labels]), strict=True):
                groups[kind].elements += each * count

    def remove(self, removed: Mapping[str, Array]) -> dict[str, Array]:
        """Remove units, given by their places in each named group. Call this only once.

        Returns, for each layer that lost output channels, the mask of those that stay.
        """
        alive = np.ones(self._unit.max(initial=-1) + 1, bool)
        for group in self.groups:
            if len(places := removed.get(group.name, ())):
                assert group.blocked is None and len(places) < group.size
                alive[group.units[places]] = False
        editor, outputs = Editor(self._model), {}
        for cut in self._tracer.cuts:
            if not (mask := alive[self._unit[cut.labels]]).all():
                cut.apply(editor, mask)
                if isinstance(cut, WeightCut) and not cut.reads:
                    outputs[cut.layer.name] = mask
        remove_unused(self._model)
        return outputs


def _runs(items: Array, keys: Array) -> list[Array]:
    return np.split(items, np.flatnonzero(np.diff(keys)) + 1) if len(items) else []


def _components(tracer: Tracer) -> Array:
    pairs = np.concatenate([np.zeros((2, 0), np.int64), *tracer.ties], axis=1)
    edges = np.ones(pairs.shape[1], bool), (pairs[0], pairs[1])
    graph = sparse.csr_array(edges, shape=(tracer.count, tracer.count))
    found: Array = sparse.csgraph.connected_components(graph, directed=False)[1]
    return found


def _units(tracer: Tracer) -> Array:
    """The unit of each label. A tensor can shrink along only one axis, so its longest is chosen."""
    unit = _components(tracer)
    for labels in tracer.labels.values():
        if len(axes := varying_axes(unit[labels])) > 1:
            kept = max(axes, key=labels.shape.__getitem__)
            line = labels[tuple(slice(None if a == kept else 1) for a in range(labels.ndim))]
            tracer.tie(labels, line)
    return _components(tracer)


def _kinds(tracer: Tracer, unit: Array) -> Array:
    """The group of each unit, found by hashing the cuts and pins in which it occurs."""
    occurrences = [cut.labels for cut in tracer.cuts] + [labels for labels, _ in tracer.pins]
    marks = np.random.default_rng(0).integers(1 << 63, size=len(occurrences), dtype=np.uint64)
    sums = np.zeros(unit.max(initial=-1) + 1, np.uint64)
    for labels, mark in zip(occurrences, marks, strict=True):
        np.add.at(sums, unit[labels].ravel(), mark)
    return np.unique_inverse(sums).inverse_indices


def _obstacle(group: Group) -> str | None:
    if group.size == 1:
        return "channels can only go all together"
    if not group.readers:
        return "read by no layer"
    if group.normalised and len(group.readers) > 1 and len(group.writers) > 1:
        return "a residual stream that is normalised over its channels"
    return None
