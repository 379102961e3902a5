"""Collecting statistics of a model's activations over the calibration samples."""

import numpy as np
import onnx_ir as ir

from onnxshrink.data.padding import draw_positions, real_rows
from onnxshrink.data.samples import Samples
from onnxshrink.graph.edit import content, name_of
from onnxshrink.graph.segment import ancestors, segment
from onnxshrink.layers.rows import channel_rows
from onnxshrink.runtime.session import Session
from onnxshrink.solve.ranges import ActivationStats
from onnxshrink.utils.arrays import Array
from onnxshrink.utils.progress import Track

_VALUES, _LEAST_ROWS = 1 << 17, 256  # This many values and rows are drawn from each tensor.
_PARTS = 64


def collect_stats(
    model: ir.Model, axes: dict[ir.Value, int], samples: Samples, seed: int, track: Track
) -> dict[str, ActivationStats]:
    """Statistics of each value in ``axes``, which gives its channel axis: 1, -1, or 0 for none."""
    computed = [value for value in axes if value.producer() is not None]
    defaults = {name_of(value): content(value) for value in axes if value.is_initializer()}
    part = segment(model, ancestors(computed), computed, samples.first.feed) if computed else None
    session = None if part is None else Session(part, simulate=True)
    rng = np.random.default_rng(seed)
    streams = {name_of(v): _Stream(axis, samples.batch_count, rng) for v, axis in axes.items()}
    for index in track(range(samples.batch_count), "Calibrating"):
        feed, _, mask = samples.batch(index)
        tensors = defaults | feed
        if part is not None and session is not None:
            tensors |= session.run({name_of(v): feed[name_of(v)] for v in part.graph.inputs})
        for name, stream in streams.items():
            stream.add(tensors[name], mask)
    return {name: stream.stats() for name, stream in streams.items()}


class _Stream:
    def __init__(self, axis: int, batches: int, rng: np.random.Generator) -> None:
        self._axis, self._batches, self._rng = axis, batches, rng
        self._rows: list[Array] = []
        self._lows: list[Array] = []
        self._highs: list[Array] = []
        self._seen = 0

    def add(self, tensor: Array, mask: Array | None) -> None:
        axis = self._axis
        if axis == 0:  # No channels are known: all values are alike.
            tensor, axis = tensor.reshape(-1, 1), -1
        if not tensor.size:
            return
        channels = tensor.shape[axis]
        most = -(-max(_VALUES // channels, _LEAST_ROWS) // self._batches)
        positions, count = draw_positions(tensor.shape, axis, mask, most, self._rng)
        if not count:
            return
        part = len(self._rows) % _PARTS
        self._rows.append(channel_rows(tensor, axis, positions))
        self._seen += count
        if axis == 1:
            planes = tensor.reshape(len(tensor), channels, -1)
            low, high = planes.min(axis=2).min(axis=0), planes.max(axis=2).max(axis=0)
        else:
            real = real_rows(mask, tensor.shape)
            rows = tensor.reshape(-1, channels)[slice(None) if real is None else real]
            low, high = rows.min(axis=0), rows.max(axis=0)
        if part == len(self._lows):
            self._lows.append(low)
            self._highs.append(high)
        else:
            np.minimum(self._lows[part], low, out=self._lows[part])
            np.maximum(self._highs[part], high, out=self._highs[part])

    def stats(self) -> ActivationStats:
        if not self._seen:
            nothing = np.zeros((1, 1), np.float32)
            return ActivationStats(nothing, nothing, nothing, 0)
        rows = np.concatenate(self._rows)
        return ActivationStats(rows, np.stack(self._lows), np.stack(self._highs), self._seen)
