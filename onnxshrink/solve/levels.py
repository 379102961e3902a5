"""Grids of a few chosen levels: powers of two, and signs."""

import numpy as np

from onnxshrink.solve.grids import QuantParams
from onnxshrink.solve.scales import SMALLEST_SCALE, shortened
from onnxshrink.utils.arrays import Array

#: No channel's scale falls below this share of the largest, or its int32 bias could overflow.
_LEAST_SHARE = 2.0**-12


def exponent_range(largest: Array, bits: int) -> tuple[Array, Array]:
    """``n1`` and ``n2`` of Zhou et al. (2017), for weights up to this magnitude."""
    top = np.floor(np.log2(4 * np.maximum(largest, SMALLEST_SCALE, dtype=float) / 3))
    return top, top + 1 - 2 ** (bits - 1) // 2


def power_grid(matrix: Array, bits: int, per_channel: bool) -> QuantParams:
    """The levels 0 and ``±2**n2 ... ±2**n1``, as whole multiples of ``2**n2``."""
    largest = np.abs(matrix).max(axis=1 if per_channel else None, keepdims=True)
    _, bottom = exponent_range(np.where(largest > 0, largest, largest.max()), bits)
    magnitudes = (0, *(2**n for n in range(2 ** (bits - 2))))
    scale, top = np.exp2(bottom).astype(np.float32), magnitudes[-1]
    zero = np.zeros(scale.shape, np.int8 if top < 128 else np.int16)
    return QuantParams(scale, zero, -top, top, magnitudes=magnitudes, pinned=True)


def sign_grid(matrix: Array, scaled: bool) -> QuantParams:
    """The levels ``±scale``. Each channel's mean magnitude is the scale of least error."""
    scale: Array = np.ones((1, 1, 1), np.float32)
    if scaled:
        scale = np.abs(matrix).mean(axis=1, keepdims=True)
        scale = shortened(np.maximum(scale, max(_LEAST_SHARE * float(scale.max()), SMALLEST_SCALE)))
    zero = np.zeros(scale.shape, np.int8)
    return QuantParams(scale, zero, -1, 1, magnitudes=(1,), pinned=not scaled)
