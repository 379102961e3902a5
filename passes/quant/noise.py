"""Predicting the error that rounding adds to a layer's output, as a share of its variance."""

import numpy as np

from onnxshrink.layers.layer import Layer
from onnxshrink.solve.ranges import ActivationStats
from onnxshrink.utils.arrays import Array


def by_input_channel(layer: Layer) -> Array:
    """The weight as ``(groups, taps, channels, outputs)``."""
    matrix = layer.matrix()
    return matrix.reshape(len(matrix), -1, layer.layout.in_channels, matrix.shape[2])


class NoiseModel:
    """A layer whose input channels are taken as uncorrelated.

    Each method takes ``scales``: the input's channels are divided by them, and the weights that
    read those channels multiplied.
    """

    def __init__(self, layer: Layer, stats: ActivationStats) -> None:
        weight = by_input_channel(layer)
        self._peaks = np.abs(weight).max(axis=1)  # (groups, channels, outputs)
        self._taps = weight.shape[1]
        self._energy = np.einsum("gtco,gtco->gc", weight, weight).astype(np.float64)
        self._variance = stats.rows.var(axis=0, dtype=np.float64).reshape(self._energy.shape)
        self._signal = float(np.vdot(self._variance, self._energy)) + 1e-30

    @property
    def reach(self) -> Array:
        """For each input channel, its largest weight against the largest of the same output."""
        if self._peaks.shape[1] == 1:  # Depthwise: each channel has a scale of its own.
            return np.zeros(len(self._peaks))
        shares: Array = self._peaks / (self._peaks.max(axis=1, keepdims=True) + 1e-30)
        typical: Array = np.sqrt(np.square(shares).mean(axis=2))
        return typical.reshape(-1)

    def from_activations(self, noise: float, scales: Array | float = 1.0) -> float:
        """The output's error if each element of the input has the mean squared error ``noise``."""
        return noise * float((self._energy.reshape(-1) * np.square(scales)).sum()) / self._signal

    def from_weights(self, scales: Array | float = 1.0) -> float:
        scales = np.broadcast_to(scales, self._energy.size).reshape(self._energy.shape)
        steps = (self._peaks * scales[..., None].astype(np.float32)).max(axis=1) / 127
        seen = self._taps * (self._variance / np.square(scales)).sum(axis=1)
        return float(seen @ np.square(steps).sum(axis=1)) / 12 / self._signal
