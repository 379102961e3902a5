"""What the parts of a finished model cost: measured seconds, or stored bytes."""

import statistics
from collections.abc import Mapping
from dataclasses import dataclass

import onnx_ir as ir

from onnxshrink.core.context import Context
from onnxshrink.graph.edit import content, name_of
from onnxshrink.layers import cost, fake_quant
from onnxshrink.layers.layer import Kind, Layer, by_weight, find_layers
from onnxshrink.runtime.attribution import layer_times

_CHANNEL_BYTES, _NODE_BYTES = 8, 1200  # A scale, a zero point and a bias; a layer's operators.
_CALL = 4e-6  # Seconds that any run takes from Python.


@dataclass(frozen=True)
class CostTable:
    products: dict[str, float]  #: By layer: what shrinks with its weights.
    outputs: dict[str, float]  #: By layer: what shrinks with its outputs alone.
    element: float  #: For one element of an activation between layers, conversions included.
    node: float  #: For one more layer, however small.
    total: float

    def layer(self, name: str) -> float:
        return self.products.get(name, 0.0) + self.outputs.get(name, 0.0)


def in_bytes(model: ir.Model, bits: Mapping[str, float], file_bytes: int) -> CostTable:
    """The costs in bytes of a working model, from its bits by layer and its file's size."""
    products, outputs = {}, {}
    for readers in by_weight(find_layers(model)):
        layer = readers[0]
        width = next((bits[x.name] for x in readers if x.name in bits), 8)
        each = width / 8 if fake_quant.grid_of(layer.weight) else content(layer.weight).itemsize
        products[layer.name] = each * layer.layout.size
        outputs[layer.name] = float(_CHANNEL_BYTES * layer.layout.channels)
    total = max(file_bytes, sum(products.values()) + sum(outputs.values()))
    return CostTable(products, outputs, 0.0, _NODE_BYTES, total)


def in_seconds(lowered: ir.Model, source: ir.Model, seconds: float, context: Context) -> CostTable:
    """Profile ``lowered``, which was made from the float model ``source`` and takes ``seconds``."""
    job, shapes, layers = context.job, context.shapes(source), find_layers(source)
    nodes = {name_of(node): node for node in lowered.graph.all_nodes()}
    found = {x: nodes[name_of(x.node)] for x in layers if name_of(x.node) in nodes}
    modelled = {x: cost.float_time(x, shapes) for x in found}
    work = {node: int(modelled[x]) for x, node in found.items()}
    times = layer_times(lowered, work, job.feed, job.settings.threads)
    # The profiler adds about as much to each node as the quickest one shows in all.
    others = [node.seconds for node in times.others]
    bias = 0.5 * min([*others, *times.layers.values()], default=0.0)
    spent = {
        x: max(times.layers.get(node, 0.0) - bias, 0.0)
        * modelled[x]
        / sum(modelled[y] for y in _siblings(x, found))
        for x, node in found.items()
    }
    between = sum(others) - bias * len(others)
    unit = min(max(seconds - _CALL, seconds / 2) / max(sum(spent.values()) + between, 1e-12), 1.0)
    moved = sum(cost.elements(v, shapes) for node in source.graph for v in node.outputs)
    shares = {x: _output_share(x, cost.positions(x, shapes)) for x in found}
    return CostTable(
        products={x.name: unit * spent[x] * (1 - shares[x]) for x in found},
        outputs={x.name: unit * spent[x] * shares[x] for x in found},
        element=unit * between / max(moved, 1),
        node=max(unit * (statistics.median(others or [0]) - bias), _CALL / 4),
        total=seconds,
    )


def _siblings(layer: Layer, found: dict[Layer, ir.Node]) -> list[Layer]:
    """The two matrices of a recurrent node share its time."""
    return [x for x in found if x.node is layer.node] if layer.kind is Kind.OTHER else [layer]


def _output_share(layer: Layer, positions: int) -> float:
    """The share of a kernel's time that goes on scaling and writing its results."""
    writing = cost.CONVERSION * positions + cost.NODE / 100
    return writing / (writing + max(positions, 4) * layer.layout.fan_in / 2)
