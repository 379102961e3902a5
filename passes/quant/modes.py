"""Which quantization modes each weight may get, and which of them is fastest."""

import re
from collections.abc import Iterable
from dataclasses import dataclass, field
from enum import StrEnum

import onnx_ir as ir

from onnxshrink.backends import Backend
from onnxshrink.graph.edit import content, in_main_graph, is_constant, is_op, sole_reader
from onnxshrink.graph.segment import ancestors, reads
from onnxshrink.layers import cost, fake_quant
from onnxshrink.layers.layer import Kind, Layer, layers_of
from onnxshrink.lowering import lstm_kernel
from onnxshrink.utils.arrays import Shapes
from onnxshrink.utils.errors import UsageError

from ..gridding import ON_A_GRID, lead_of, unusable, worth_storing
from .regions import Regions

_MAX_FAN_IN = 2**30 // (255 * 127)  # Half of int32 for the sum, and half for the bias.
_CHEAP_TAIL = 0.1  # A last Conv is cheap below this share of the time of all convolutions.
_SMALL_LSTM = 4 * 48**2  # With fewer recurrent weights, quantizing each step does not pay.
_QUANTIZE_ELEMENT = 8  # The time to quantize one input of a product, which keeps its layout.
_SLOWER = "an integer kernel would be slower"


class Mode(StrEnum):
    STATIC = "static"
    DYNAMIC = "dynamic"
    WEIGHT_ONLY = "weight-only"
    HALF = "float16 storage"  #: For a weight that 8 bits would hurt too much.
    FLOAT = "float"


@dataclass(frozen=True)
class LayerQuantConfig:
    """What a plan gives one weight."""

    mode: Mode
    bits: float = 8
    coded: bool = False  #: Codes of variable length, of about ``bits`` bits on average.

    def __str__(self) -> str:
        if self.mode in (Mode.HALF, Mode.FLOAT) or (self.bits, self.coded) == (8, False):
            return str(self.mode)
        return f"{self.mode}, {'about ' if self.coded else ''}{self.bits:g} bits"

    @classmethod
    def parse(cls, text: int | str) -> LayerQuantConfig:
        pattern = rf"({'|'.join(Mode)})(?: ?, ?(?:([2-8]|16)|about ([1-7](?:\.\d+)?)) bits)?"
        if (match := re.fullmatch(pattern, " ".join(str(text).lower().split()))) is None:
            raise UsageError(
                f"quant cannot follow {text!r} in the recipe. Write one of {', '.join(Mode)}; and "
                "perhaps a width, as in 'static, 4 bits' or 'static, about 3.5 bits'."
            )
        return cls(Mode(match[1]), float(match[2] or match[3] or 8), bool(match[3]))


@dataclass(eq=False)
class Candidate:
    """A weight, the layers that read it, and the integer modes still open to it, fastest first."""

    readers: list[Layer]
    modes: list[Mode] = field(default_factory=list)
    why_not_integer: str = ""
    block: int = 0  #: The inputs that share a scale; 0 for all.
    raw: bool = False  #: Whether it reads features of unknown scale that no sample shows.
    projects: bool = False  #: Whether it hands those on to another layer, with no activation.

    @property
    def gridded(self) -> bool:
        """Whether an earlier pass has put the weight on a grid, where it then stays."""
        return fake_quant.grid_of(self.lead.weight) is not None

    @property
    def lead(self) -> Layer:
        return lead_of(self.readers)

    @property
    def integer_readers(self) -> list[Layer]:
        """The readers that can use the lead's grid on an integer kernel."""
        lead = self.lead
        return [
            layer
            for layer in self.readers
            if (layer.kind, layer.layout, layer.dtype) == (lead.kind, lead.layout, lead.dtype)
        ]

    def worth_storing(self, bits: float) -> bool:
        return not self.gridded and worth_storing(self.lead, bits)

    @property
    def fits_half(self) -> bool:
        """Whether float16 is smaller than the weight's type, and holds it to full precision."""
        weight = content(self.lead.weight)
        largest = float(max(weight.max(), -weight.min()))
        return weight.itemsize > 2 and 1e-3 < largest < 6e4 and not self.gridded

    def bar(self, reason: str, *modes: Mode) -> None:
        """Close these modes, or all. The reason is kept if none is left."""
        if self.modes:
            self.modes = [mode for mode in self.modes if modes and mode not in modes]
            self.why_not_integer = "" if self.modes else reason


def refusal(readers: list[Layer]) -> str | None:
    """Why the weight that these layers read stays in float."""
    gridded = fake_quant.grid_of(readers[0].weight)
    if gridded and (any(map(fake_quant.kernel_of, readers)) or not gridded.grid.fits_kernels):
        return ON_A_GRID
    return unusable(readers[0])


def open_modes(
    readers: list[Layer], model: ir.Model, has_data: bool, backend: Backend
) -> Candidate:
    """The modes that are possible at all."""
    candidate = Candidate(readers, [Mode.STATIC, Mode.DYNAMIC])
    lead = candidate.lead
    if lead.kind is Kind.EMBEDDING:
        candidate.bar("a table")
    if is_op(lead.node, "LSTM") and len(readers) == 1:
        candidate.bar("an LSTM has no fixed ranges", Mode.STATIC)
        if why := _lstm_refusal(lead, backend):
            candidate.bar(why)
    elif lead.kind is Kind.OTHER:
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
    if not all(in_main_graph(layer.node, model) for layer in candidate.integer_readers):
        candidate.bar("inside a subgraph, where nothing is calibrated", Mode.STATIC)
    return candidate


def _lstm_refusal(layer: Layer, backend: Backend) -> str | None:
    both = layers_of(layer.node)
    if len(both) < 2 or any(each.shared for each in both):
        return "the integer LSTM needs two plain weights"
    if any(x.layout.shape[0] > 1 and x.layout.shape[2] % 2 for x in both):  # See the pair rule.
        return "the integer LSTM could saturate at an odd width"
    grids = (fake_quant.grid_of(each.weight) for each in both)
    if len({each.grid.zero.dtype if each else None for each in grids}) > 1:
        return "its two weights are on different kinds of grid"
    if fake_quant.Kernel.LSTM not in backend.kernels:
        return f"{backend.name} has no integer LSTM"
    return lstm_kernel.refusal(layer.node)


def static_layers(candidates: Iterable[Candidate]) -> list[Layer]:
    """The layers that would be static if each weight got its fastest mode."""
    return [x for c in candidates if c.modes[:1] == [Mode.STATIC] for x in c.integer_readers]


def chained(layer: Layer, outputs: set[ir.Value]) -> bool:
    """Whether the layer's input comes straight from an integer kernel, and goes nowhere else."""
    return layer.input in outputs and sole_reader(layer.input) is not None


def integer_outputs(layers: Iterable[Layer]) -> set[ir.Value]:
    return {fake_quant.clamped(layer.node.outputs[0]) for layer in layers}


def bar_slow_modes(candidates: list[Candidate], model: ir.Model, shapes: Shapes) -> None:
    """Leave integer kernels only where they pay for the conversions around them."""
    convs = [c for c in candidates if c.modes and c.lead.kind is Kind.CONV]
    total = sum(cost.float_time(c.lead, shapes) for c in convs)
    nodes = (x.node for c in candidates for x in c.readers if in_main_graph(x.node, model))
    upstream = set(ancestors(value for node in nodes for value in reads(node)))
    for candidate in convs:
        layer = candidate.lead
        float_time = cost.float_time(layer, shapes)
        # In float the layer would need conversions of its own, unless nothing comes before it.
        inputs, outputs = (cost.elements(value, shapes) for value in (layer.input, layer.output))
        edges = inputs + outputs if layer.input.producer() else -inputs
        if cost.integer_time(layer, shapes) > float_time + cost.CONVERSION * edges:
            candidate.bar(_SLOWER)
        elif layer.node not in upstream and float_time < _CHEAP_TAIL * total:
            candidate.bar("a cheap last layer, whose outputs stay in float")
    losing = Regions(model, static_layers(convs), shapes).unprofitable()
    for candidate in convs:
        if candidate.lead.node in losing:
            candidate.bar(_SLOWER)
    quantized: set[ir.Value] = set()
    for candidate in candidates:
        layer = candidate.lead
        if layer.kind is Kind.OTHER and layer.layout.size < _SMALL_LSTM and layer.slot == 2:
            candidate.bar(_SLOWER)
        if layer.kind is not Kind.DENSE or not candidate.modes:
            continue
        entry = cost.NODE + _QUANTIZE_ELEMENT * cost.positions(layer, shapes) * layer.layout.fan_in
        gain = cost.float_time(layer, shapes) - cost.integer_time(layer, shapes)
        if gain <= entry:
            stays_static = gain > 0 and chained(layer, quantized)
            candidate.bar(_SLOWER, *([Mode.DYNAMIC] if stays_static else []))
        quantized |= integer_outputs(static_layers([candidate]))
