"""Choosing the range of an activation from fixed-size statistics of its values."""

from dataclasses import dataclass
from functools import partial
from typing import Literal

import numpy as np
from scipy import special

from onnxshrink.solve.scales import power_of_two
from onnxshrink.utils.arrays import Array

type RangeMethod = Literal["mse", "minmax", "percentile", "entropy"]

_STEPS = 255
_BINS = 2048
_PERCENTILE = 99.999
_SMALLEST_SCALE = 2.0**-40
#: Rounding errors cancel in the next layer's sums. Clipping always shrinks the strongest features,
#: so the same squared error does this much more harm.
_CLIPPING_HARM = 16.0


@dataclass(frozen=True)
class ActivationStats:
    """A tensor over many samples: some of its channel vectors, and its channels' extremes."""

    rows: Array  #: ``(rows, channels)``, drawn evenly.
    lows: Array  #: ``(parts, channels)``: the least value within each part of the samples.
    highs: Array
    seen: int  #: The rows from which ``rows`` were drawn.

    @property
    def finite(self) -> bool:
        """False for a tensor that holds infinities, NaN, or a mask's stand-in for them."""
        return bool(self.seen and self.reach.max() < 1e8)

    @property
    def reach(self) -> Array:
        """The largest magnitude of each channel."""
        reach: Array = np.maximum(self.highs.max(axis=0), -self.lows.min(axis=0))
        return reach

    def half(self) -> ActivationStats:
        """The statistics with the extremes of every other part only."""
        return ActivationStats(self.rows, self.lows[::2], self.highs[::2], self.seen // 2)

    def pooled(self) -> ActivationStats:
        """The statistics with all samples as one part."""
        lows, highs = self.lows.min(axis=0, keepdims=True), self.highs.max(axis=0, keepdims=True)
        return ActivationStats(self.rows, lows, highs, self.seen)

    def divided(self, scales: Array) -> ActivationStats:
        """The statistics of the tensor with each channel divided by a positive number."""
        rows, lows, highs = (a / scales for a in (self.rows, self.lows, self.highs))
        return ActivationStats(rows, lows, highs, self.seen)

    def floored(self, floor: Array) -> ActivationStats:
        """The statistics of the tensor with each channel raised to at least its ``floor``."""
        rows, lows, highs = (np.maximum(a, floor) for a in (self.rows, self.lows, self.highs))
        return ActivationStats(rows, lows, highs, self.seen)

    def span(self) -> tuple[float, float]:
        """The least and greatest value, widened to hold zero."""
        return min(float(self.lows.min()), 0.0), max(float(self.highs.max()), 0.0)

    def dynamic_noise(self, scales: Array | float = 1.0) -> float:
        """The mean squared error of a grid that spans each part anew, after dividing channels."""
        highs, lows = (self.highs / scales).max(axis=1), (self.lows / scales).min(axis=1)
        widths = highs.clip(0) - lows.clip(None, 0)
        return float(np.mean(np.square(widths / _STEPS)) / 12 * np.mean(self.rows != 0))


@dataclass(frozen=True)
class ActivationGrid:
    """``r = scale * (q - zero)`` for uint8 ``q``, and the mean squared error that it adds."""

    scale: float
    zero: int
    noise: float


def fit_range(
    stats: ActivationStats, method: RangeMethod, symmetric: bool, pow2: bool = False
) -> ActivationGrid:
    """The uint8 grid for a tensor. A signed symmetric grid is centred on 128."""
    low, high = stats.span()
    if high - low < _SMALLEST_SCALE:
        return ActivationGrid(_SMALLEST_SCALE, 0, 0.0)
    histogram = _Histogram(stats)
    if method == "percentile":
        low, high = histogram.percentiles()
    elif method != "minmax":
        harm = partial(histogram.squared_error, clipping=_CLIPPING_HARM)
        loss = harm if method == "mse" else histogram.divergence
        shares = np.geomspace(1, 1 / 8, 40)
        if symmetric and low < 0:
            high = max(high, -low)
            high = min(high * shares, key=lambda top: loss(-top, top))
            low = -high
        else:
            high = min(high * shares, key=lambda top: loss(low, top))
            low = min(low * shares, key=lambda bottom: loss(bottom, high)) if low else low
    if symmetric and low < 0:
        scale, zero = max(high, -low) / 127, 128
    else:
        scale = max((high - low) / _STEPS, _SMALLEST_SCALE)
        zero = round(-low / scale)

    def grid(step: float) -> ActivationGrid:
        noise = histogram.squared_error(-zero * step, (_STEPS - zero) * step)
        return ActivationGrid(step, zero, noise)

    if not pow2:
        return grid(float(scale))
    above = float(power_of_two(np.array(scale)))
    steps = [above] if method == "minmax" else [above, above / 2]
    return min(map(grid, steps), key=lambda each: each.noise)


class _Histogram:
    """The shares of a tensor's values. Zeros are left out, since every grid holds them."""

    def __init__(self, stats: ActivationStats) -> None:
        def count(values: Array) -> Array:
            return np.histogram(values[values != 0], edges.size - 1, stats.span())[0]

        edges = np.linspace(*stats.span(), _BINS + 1)
        self.centres = (edges[1:] + edges[:-1]) / 2
        # The drawn rows show the bulk. They miss the far tails, which the extremes show.
        bulk = count(stats.rows) / stats.rows.size
        tails = (count(stats.lows) + count(stats.highs)) / (stats.seen * stats.rows.shape[1])
        self.shares: Array = np.maximum(bulk, tails)

    def percentiles(self) -> tuple[float, float]:
        tail = 1 - _PERCENTILE / 100
        below, above = self.shares.cumsum(), self.shares[::-1].cumsum()
        low, high = self.centres[np.argmax(below > tail)], self.centres[~np.argmax(above > tail)]
        return min(float(low), 0.0), max(float(high), 0.0)

    def squared_error(self, low: float, high: float, clipping: float = 1.0) -> float:
        clipped = clipping * np.square(self.centres - self.centres.clip(low, high))
        return float(self.shares @ (clipped + ((high - low) / _STEPS) ** 2 / 12))

    def divergence(self, low: float, high: float) -> float:
        """Kullback-Leibler divergence of the quantized distribution from the clipped one."""
        inside = np.flatnonzero((self.centres >= low) & (self.centres <= high))
        if len(inside) < _STEPS:
            return np.inf
        kept = self.shares[inside]
        clipped = kept.copy()
        clipped[0] += self.shares[: inside[0]].sum()
        clipped[-1] += self.shares[inside[-1] + 1 :].sum()
        level = np.arange(len(inside)) * _STEPS // len(inside)
        filled = clipped > 0
        each = np.bincount(level, kept) / np.bincount(level, filled).clip(1)
        quantized = np.maximum(each[level] * filled, 1e-12)
        return float(special.rel_entr(clipped / clipped.sum(), quantized / quantized.sum()).sum())
