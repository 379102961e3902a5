"""What can be assumed of a layer's input without any data.

Neighbouring pixels are alike, and the outputs of a Relu share a positive mean. Rounding that
knows this keeps the errors within each kernel, and within each output channel, from adding up.
"""

import numpy as np
from scipy.spatial import distance

from onnxshrink.graph.edit import producer_before
from onnxshrink.layers import fake_quant
from onnxshrink.layers.layer import Kind, Layer
from onnxshrink.utils.arrays import Array

_NEIGHBOUR = 0.8  # The correlation of adjacent pixels.
_OWN = 0.05  # The share of an input's variance that no other input has.
_MEAN = 0.5  # The squared mean of a rectified input, against its variance.
_MAX_FAN_IN = 8192
_KEEP_SIGN = ("MaxPool", "AveragePool", "GlobalAveragePool", "Flatten", "Reshape", "Concat")


def assumed_moment(layer: Layer) -> Array | None:
    """``XᵀX`` for each group, or None if nothing is assumed."""
    layout = layer.layout
    if layer.kind not in (Kind.DENSE, Kind.CONV) or layout.fan_in > _MAX_FAN_IN:
        return None
    kernel, channels = layout.kernel, layout.in_channels
    bounds = fake_quant.clamp_bounds(producer_before(layer.input, *_KEEP_SIGN, *fake_quant.QDQ_OPS))
    mean = _MEAN if bounds is not None and bounds[0] == 0 else 0.0
    if layout.fan_in == channels and not mean:
        return None
    taps = np.indices(kernel or [1]).reshape(len(kernel) or 1, -1).T
    alike = _NEIGHBOUR ** distance.cdist(taps, taps) + _OWN * np.eye(len(taps))
    moment = np.kron(alike.astype(np.float32), np.eye(channels, dtype=np.float32)) + mean
    return np.broadcast_to(moment, (layout.groups, *moment.shape))
