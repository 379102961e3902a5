"""How much an error at each layer's output hurts the model's outputs."""

from collections.abc import Callable, Iterable, Iterator, Sequence

import numpy as np

from onnxshrink.calibration.activation_cache import ActivationCache
from onnxshrink.data.padding import draw_positions
from onnxshrink.evaluation.endings import with_scores
from onnxshrink.evaluation.gate import WORST, Gate, assess, estimated_error
from onnxshrink.evaluation.pairs import Pair, numbered
from onnxshrink.graph.edit import in_main_graph, name_of
from onnxshrink.graph.lengths import deciding_lengths
from onnxshrink.layers.layer import Layer, layers_by_name
from onnxshrink.layers.rows import channel_rows
from onnxshrink.utils.arrays import Array

#: Each probe runs the rest of the model, so deeper models probe only this many layers.
MAX_PROBES = 96
_NOISE = 0.05  # A probe adds this share of the standard deviation of the layer's output.
_SAMPLED = 16  # The mean of a layer's output is taken from this many batches.
#: The sensitivity of a layer that decides an output's length, which puts any change to it last.
UNTOUCHABLE = 1e8


def sensitivities(gate: Gate, layers: Sequence[Layer], seed: int) -> dict[str, float]:
    """For each layer, the estimated error at the outputs per relative squared error at its own.

    The gate has the model, the samples and the probes. One layer's output is disturbed at a time.
    A layer that is not probed takes the value of the last that was.
    """
    model, metrics = with_scores(gate.original, gate.task.decisions)[0], gate.task.metrics
    twins = layers_by_name(model)
    layers = [twins[layer.name] for layer in layers]
    reachable = [layer for layer in layers if in_main_graph(layer.node, model)]
    probed = reachable[:: -(-len(reachable) // MAX_PROBES) or 1]
    rng = np.random.default_rng(seed)
    cache, batches = ActivationCache(model, gate.samples), list(gate.samples)
    for layer in gate.track(probed, "Probing sensitivity"):
        (outputs,) = cache.fetch(layer.output)
        cache.fork({layer.output: _disturbance(layer, outputs, cache.masks, rng)})
    names = {name for metric in metrics for name in metric.outputs}
    read = [x for x in model.graph.outputs if name_of(x) in names and not x.is_initializer()]
    spools = dict(zip(map(name_of, read), cache.fetch(*read), strict=True))

    def pairs(probe: int) -> Iterator[Pair]:
        def run(index: int) -> dict[str, Array]:
            return {name: spool[index] for name, spool in spools.items()}

        start = probe * len(batches)
        return numbered((x, run(n), run(start + n)) for n, x in enumerate(batches))

    fitted = [x.fitted(pairs(0)) for x in metrics if spools.keys() >= set(x.outputs)]
    found = {}
    for probe, layer in enumerate(gate.track(probed, ""), 1):
        error = estimated_error(assess(fitted, pairs(probe)))
        found[layer.name] = WORST if error == WORST else min(error / _NOISE**2, UNTOUCHABLE / 10)
    last = max(found.values(), default=1.0)
    # A length moves in whole steps, so a probe that leaves it alone has only been lucky.
    deciding = deciding_lengths(model) if WORST in found.values() else set()
    free = (found[x.name] for x in probed if x.node not in deciding)
    last, result = max(free, default=last), {}
    for layer in layers:
        if layer.node not in deciding:
            last = found.get(layer.name, last)
        result[layer.name] = UNTOUCHABLE if layer.node in deciding else last
    return result


def _disturbance(
    layer: Layer, outputs: Iterable[Array], masks: list[Array | None], rng: np.random.Generator
) -> Callable[[Array], Array]:
    """Adds to each channel a little of another, about that one's mean.

    Like the error of a changed weight, this follows the signal. White noise would average out in
    a pool, and make the layers ahead of it look harmless.
    """
    axis, drawn = layer.channel_axis, []
    for y, mask in zip(outputs, masks[:_SAMPLED], strict=False):
        y = np.atleast_1d(y)
        drawn.append(channel_rows(y, axis, draw_positions(y.shape, axis, mask, 256, rng)[0]))
    rows = np.concatenate([part for part in drawn if part.shape[1:] == drawn[0].shape[1:]])
    rows = np.nan_to_num(rows.astype(np.float64), posinf=0, neginf=0)
    mean = rows.mean(axis=0).astype(np.float32) if len(rows) > 1 else np.float32(0)
    order = np.roll(np.arange(rows.shape[1]), rng.integers(1, max(rows.shape[1], 2)))
    gains = _NOISE * rng.choice(np.array([-1, 1], np.float32), len(order))

    def disturb(y: Array) -> Array:
        channels_last = np.moveaxis(np.atleast_1d(y), axis, -1)
        if channels_last.shape[-1] != len(order):  # The output has no fixed channels.
            return np.asarray(y * (1 + _NOISE), y.dtype)
        changed = channels_last + gains * (channels_last - mean)[..., order]
        return np.asarray(np.moveaxis(changed, -1, axis), y.dtype, order="C").reshape(y.shape)

    return disturb
