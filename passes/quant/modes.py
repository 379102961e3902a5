"""Which treatments each weight may get, and which of them is fastest."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass, field
from enum import StrEnum

import numpy as np
import onnx_ir as ir

from onnxshrink.arrays import Shapes
from onnxshrink.graph import cost, fake
from onnxshrink.graph.edit import content, is_constant, sole_reader
from onnxshrink.graph.layers import Kind, Layer
from onnxshrink.graph.segment import reads

from .regions import Regions

_OVERHEAD_BYTES = 400  # The nodes that decode a weight.
_MASK = 1e8
_MAX_FAN_IN = 2**30 // (255 * 127)  # Half of int32 for the sum, and half for the bias.
_CHEAP_TAIL = 0.1  # As a share of the time of all convolutions.
_QUANTIZE_ELEMENT = 8  # A product's input needs no change of layout.
_SLOWER = "an integer kernel would be slower"


class Mode(StrEnum):
    STATIC = "static"
    DYNAMIC = "dynamic"
    WEIGHT_ONLY = "weight-only"
    HALF = "float16 storage"  #: For a weight that 8 bits would hurt too much.
    FLOAT = "float"


@dataclass(eq=False)
class Candidate:
    """A weight, the layers that read it, and the integer modes still open to it, fastest first."""

    readers: list[Layer]
    modes: list[Mode] = field(default_factory=list)
    why_not_integer: str = ""

    @property
    def lead(self) -> Layer:
        """The reader for which the grid is made: a product or a Conv, if there is one."""
        products = (x for x in self.readers if x.kind in (Kind.DENSE, Kind.CONV))
        return next(products, self.readers[0])

    @property
    def integer_readers(self) -> list[Layer]:
        """The readers that can use the lead's grid on an integer kernel."""
        lead = self.lead
        return [
            layer
            for layer in self.readers
            if (layer.kind, layer.layout, layer.dtype) == (lead.kind, lead.layout, lead.dtype)
            and layer.node.graph is lead.node.graph
        ]

    @property
    def worth_storing(self) -> bool:
        layout = self.lead.layout
        saved = (content(self.lead.weight).itemsize - 1) * layout.size
        return bool(saved > 4 * layout.channels + _OVERHEAD_BYTES)

    @property
    def fits_half(self) -> bool:
        """Whether float16 is smaller than the weight's type, and holds it to full precision."""
        weight = content(self.lead.weight)
        return weight.itemsize > 2 and 1e-3 < float(max(weight.max(), -weight.min())) < 6e4

    def bar(self, reason: str, *modes: Mode) -> None:
        """Close these modes, or all. The reason is kept if none is left."""
        if self.modes:
            self.modes = [mode for mode in self.modes if modes and mode not in modes]
            self.why_not_integer = "" if self.modes else reason


def refusal(readers: list[Layer]) -> str | None:
    """Why the weight that these layers read stays in float."""
    if fake.grid_of(readers[0].weight):
        return "already on a grid"
    weight = content(readers[0].weight)
    mask = np.finfo(np.float16).max if weight.dtype == np.float16 else _MASK
    return (
        None if max(float(weight.max()), -float(weight.min())) < mask else "a mask, or not finite"
    )


def open_modes(readers: list[Layer], model: ir.Model, has_data: bool) -> Candidate:
    """The modes that are possible at all."""
    candidate = Candidate(readers, [Mode.STATIC, Mode.DYNAMIC])
    lead = candidate.lead
    if lead.kind is Kind.EMBEDDING:
        candidate.bar("a table")
    if lead.kind is Kind.OTHER:
        candidate.bar("no integer kernel for this use of a weight")
    if lead.dtype != ir.DataType.FLOAT:
        candidate.bar(f"it computes in {lead.dtype.numpy()}")
    if lead.layout.fan_in > _MAX_FAN_IN:
        candidate.bar("its sums could overflow int32")
    if any(is_constant(layer.input) for layer in candidate.integer_readers):
        candidate.bar("its input is constant")
    if lead.kind is Kind.CONV:
        candidate.bar("", Mode.DYNAMIC)
    if not has_data:
        candidate.bar("no data to calibrate on", Mode.STATIC)
    if lead.node.graph is not model.graph:
        candidate.bar("inside a subgraph, where nothing is calibrated", Mode.STATIC)
    return candidate


def static_layers(candidates: Iterable[Candidate]) -> list[Layer]:
    """The layers that would be static if each weight got its fastest mode."""
    return [x for c in candidates if c.modes[:1] == [Mode.STATIC] for x in c.integer_readers]


def chained(layer: Layer, outputs: set[ir.Value]) -> bool:
    """Whether the layer's input comes straight from an integer kernel, and goes nowhere else."""
    return layer.input in outputs and sole_reader(layer.input) is not None


def integer_outputs(layers: Iterable[Layer]) -> set[ir.Value]:
    return {fake.clamped(layer.node.outputs[0]) for layer in layers}


def bar_slow_modes(candidates: list[Candidate], model: ir.Model, shapes: Shapes) -> None:
    """Leave integer kernels only where they pay for the conversions around them."""
    convs = [c for c in candidates if c.modes and c.lead.kind is Kind.CONV]
    total = sum(cost.float_time(c.lead, shapes) for c in convs)
    upstream = _upstream_of(candidates, model)
    for candidate in convs:
        layer = candidate.lead
        float_time = cost.float_time(layer, shapes)
        # In float it would need conversions of its own, unless nothing comes before it.
        inputs = cost.elements(layer.input, shapes) * (1 if layer.input.producer() else -1)
        edges = inputs + cost.elements(layer.output, shapes) * bool(layer.input.producer())
        if cost.integer_time(layer, shapes) > float_time + cost.CONVERSION * edges:
            candidate.bar(_SLOWER)
        elif layer.node not in upstream and float_time < _CHEAP_TAIL * total:
            candidate.bar("a cheap last layer, whose outputs stay in float")
    losing = Regions(model, static_layers(convs), shapes).unprofitable()
    for candidate in convs:
        if candidate.lead.node in losing:
            candidate.bar(_SLOWER)
    outputs: set[ir.Value] = set()
    for candidate in candidates:
        layer = candidate.lead
        if layer.kind is not Kind.DENSE or not candidate.modes:
            continue
        entry = cost.NODE + _QUANTIZE_ELEMENT * cost.positions(layer, shapes) * layer.layout.fan_in
        gain = cost.float_time(layer, shapes) - cost.integer_time(layer, shapes)
        if gain <= entry:
            candidate.bar(_SLOWER, *[Mode.DYNAMIC] * (gain > 0 and chained(layer, outputs)))
        outputs |= integer_outputs(static_layers([candidate]))


def _upstream_of(candidates: list[Candidate], model: ir.Model) -> set[ir.Node | None]:
    """The nodes whose results reach some layer."""
    layers = {layer.node for candidate in candidates for layer in candidate.readers}
    upstream: set[ir.Node | None] = set()
    for node in reversed(model.graph):
        if node in layers or node in upstream:
            upstream.update(value.producer() for value in reads(node))
    return upstream
