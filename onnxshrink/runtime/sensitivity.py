"""How much an error at each layer's output hurts the model's outputs."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np
import onnx_ir as ir

from onnxshrink.arrays import Array
from onnxshrink.data.padding import real_rows
from onnxshrink.data.samples import Samples
from onnxshrink.graph.edit import name_of
from onnxshrink.graph.layers import Layer
from onnxshrink.metrics.base import Pair
from onnxshrink.metrics.error import Error
from onnxshrink.progress import Track
from onnxshrink.runtime.frontier import Frontier

#: Each probe runs the rest of the model, so deeper models probe only this many layers.
MAX_PROBES = 96
_NOISE = 0.05  # As a share of the standard deviation of the layer's output.
_WORST = 1e4  # The damage of a probe that breaks the outputs altogether.


def sensitivities(
    model: ir.Model, layers: Sequence[Layer], samples: Samples, seed: int, track: Track
) -> dict[str, float]:
    """For each layer, the damage at the outputs per unit of relative squared error at its own.

    Damage is the square of the ``error`` metric, as a fraction. It is found by adding noise to one
    layer's output at a time. A layer that is not probed takes the value of the last that was.
    """
    reachable = [
        layer
        for layer in layers
        if layer.node.graph is model.graph and layer.output.name and layer.output.uses()
    ] + [layer for layer in layers if layer.output in model.graph.outputs]
    order = {layer: place for place, layer in enumerate(layers)}
    reachable = sorted(set(reachable), key=order.__getitem__)
    probed = reachable[:: -(-len(reachable) // MAX_PROBES) or 1]
    rng = np.random.default_rng(seed)
    frontier = Frontier(model, samples)
    batches = len(frontier.masks)
    for layer in track(probed, "Probing sensitivity"):
        (outputs,) = frontier.fetch(layer.output)
        size = _NOISE * _deviation(outputs[0], frontier.masks[0])
        frontier.fork({layer.output: lambda y, size=size: _disturb(y, size, rng)})  # type: ignore[misc]
    computed = [value for value in model.graph.outputs if not value.is_initializer()]
    spools = dict(zip(map(name_of, computed), frontier.fetch(*computed), strict=True))

    def run(index: int) -> dict[str, Array]:
        return {name: spool[index] for name, spool in spools.items()}

    found = {}
    for probe, layer in enumerate(probed, 1):
        pairs = (Pair(batch, run(i), run(probe * batches + i)) for i, batch in enumerate(samples))
        found[layer.name] = min((Error().judge(pairs).drop / 100 / _NOISE) ** 2, _WORST)
    last = max(found.values(), default=1.0)
    return {layer.name: (last := found.get(layer.name, last)) for layer in layers}


def _deviation(y: Array, mask: Array | None) -> float:
    real = real_rows(mask, y.shape)
    values = y if real is None else y.reshape(len(real), -1)[real]
    values = values[np.isfinite(values)]
    return float(values.std(dtype=np.float64)) if values.size else 0.0


def _disturb(y: Array, size: float, rng: np.random.Generator) -> Array:
    return (y + size * rng.standard_normal(y.shape, np.float32)).astype(y.dtype)
