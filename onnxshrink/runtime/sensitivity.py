"""How much an error at each layer's output hurts the model's outputs."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from functools import partial

import numpy as np
import onnx_ir as ir

from onnxshrink.arrays import Array
from onnxshrink.data.padding import draw_positions
from onnxshrink.data.samples import Samples
from onnxshrink.graph.edit import name_of
from onnxshrink.graph.layers import Layer
from onnxshrink.graph.rows import channel_rows
from onnxshrink.metrics.base import Pair
from onnxshrink.metrics.error import Error
from onnxshrink.progress import Track
from onnxshrink.runtime.frontier import Frontier

#: Each probe runs the rest of the model, so deeper models probe only this many layers.
MAX_PROBES = 96
_NOISE = 0.05  # As a share of the standard deviation of the layer's output.
_GLANCE = 16  # Batches from which that is taken.
_WORST = 1e4  # The damage of a probe that breaks the outputs altogether.


def sensitivities(
    model: ir.Model, layers: Sequence[Layer], samples: Samples, seed: int, track: Track
) -> dict[str, float]:
    """For each layer, the damage at the outputs per unit of relative squared error at its own.

    Damage is the square of the ``error`` metric, as a fraction. It is found by adding noise to one
    layer's output at a time. A layer that is not probed takes the value of the last that was.
    """
    reachable = [layer for layer in layers if layer.node.graph is model.graph]
    probed = reachable[:: -(-len(reachable) // MAX_PROBES) or 1]
    rng = np.random.default_rng(seed)
    frontier = Frontier(model, samples)
    batches = len(frontier.masks)
    for layer in track(probed, "Probing sensitivity"):
        (outputs,) = frontier.fetch(layer.output)
        size = _NOISE * _deviation(layer, outputs, frontier.masks, rng)
        frontier.fork({layer.output: partial(_disturb, size=size, rng=rng)})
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


def _deviation(
    layer: Layer, outputs: Iterable[Array], masks: list[Array | None], rng: np.random.Generator
) -> float:
    """About each channel's own mean: offsets carry no signal, and can be far larger."""
    axis, drawn = layer.channel_axis, []
    for y, mask in zip(outputs, masks[:_GLANCE], strict=False):
        y = np.atleast_1d(y)
        drawn.append(channel_rows(y, axis, draw_positions(y.shape, axis, mask, 256, rng)[0]))
    alike = [rows for rows in drawn if rows.shape[1:] == drawn[0].shape[1:]]
    rows = np.nan_to_num(np.concatenate(alike).astype(np.float64), posinf=0, neginf=0)
    return float(np.sqrt(rows.var(axis=0).mean()) or rows.std()) if rows.size else 0.0


def _disturb(y: Array, size: float, rng: np.random.Generator) -> Array:
    return np.asarray(y + size * rng.standard_normal(y.shape, np.float32), y.dtype)
