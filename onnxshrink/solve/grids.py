"""Grids: the values that a weight may take, ``r = S(q - Z)``.

**The pair rule.** On x86 without VNNI, the kernels for uint8 activations and int8 weights add the
products of rows ``2j`` and ``2j + 1`` in int16, and clamp. Since ``255 * 128 < 2**15``, no input
can saturate when ``|q[2j] + q[2j + 1]| <= 128``. A *paired* grid holds that rule.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import TypeAlias

import numpy as np

from onnxshrink.arrays import Array

#: Takes row ``k`` of a matrix, as ``(groups, outputs)``, to the grid. Each row is asked for once.
Snap: TypeAlias = Callable[[int, Array], Array]

PAIR_LIMIT = 128
_SMALLEST_SCALE = 1e-24  # Times any activation scale, this is still a normal float32.


@dataclass(frozen=True)
class IntGrid:
    """Evenly spaced levels for a ``(groups, inputs, outputs)`` matrix."""

    scale: Array  #: float32, ``(groups, 1, outputs)`` or ``(1, 1, 1)``.
    zero: Array  #: In the shape of ``scale`` and the type of the codes.
    low: int
    high: int
    paired: bool = False

    def encode(self, matrix: Array) -> Array:
        """The nearest legal codes."""
        exact = matrix / self.scale
        exact += self.zero
        codes: Array = np.rint(exact).clip(self.low, self.high)
        if self.paired:
            first, second = _pairs(codes)
            total = first + second
            broken = np.nonzero(np.abs(total) > PAIR_LIMIT)
            bound = np.sign(total[broken]) * PAIR_LIMIT
            wanted = [half[broken] for half in _pairs(exact)]
            split = np.rint((bound + wanted[0] - wanted[1]) / 2)
            first[broken] = split.clip(
                np.maximum(self.low, bound - self.high), np.minimum(self.high, bound - self.low)
            )
            second[broken] = bound - first[broken]
        return codes.astype(self.zero.dtype)

    def decode(self, codes: Array) -> Array:
        values: Array = (codes.astype(np.float32) - self.zero) * self.scale
        return values

    def nearest(self, matrix: Array) -> Array:
        return self.decode(self.encode(matrix))

    def snapper(self) -> Snap:
        """Rounds one matrix row by row, in any order. The later row of a pair gives way."""
        scale, zero = self.scale[:, 0], self.zero[:, 0].astype(np.float32)
        low, high = self.low - zero, self.high - zero
        waiting: dict[int, Array] = {}

        def snap(k: int, row: Array) -> Array:
            steps = np.minimum(np.maximum(np.rint(row / scale), low), high)
            if (partner := waiting.pop(k ^ 1, None)) is not None:
                steps = np.minimum(np.maximum(steps, -PAIR_LIMIT - partner), PAIR_LIMIT - partner)
            elif self.paired:
                waiting[k] = steps
            values: Array = steps * scale
            return values

        return snap


def _pairs(matrix: Array) -> tuple[Array, Array]:
    end = matrix.shape[1] // 2 * 2
    return matrix[:, 0:end:2], matrix[:, 1:end:2]


def fit_int_grid(
    matrix: Array,
    *,
    symmetric: bool = True,
    per_channel: bool = True,
    paired: bool = False,
    one_zero: bool = False,
    floor: Array | float = 0.0,
) -> IntGrid:
    """The 8-bit grid that spans a matrix.

    A symmetric grid is int8 without -128, or uint8 for a matrix with no negative entry. An
    asymmetric one is uint8, whose kernels cannot saturate; with ``one_zero`` its channels share
    their zero point. No scale falls below ``floor``, given per channel.
    """
    axes = 1 if per_channel else None

    def largest(values: Array) -> Array:
        top: Array = values.max(axis=axes, keepdims=True, initial=0)
        return top

    above, below = largest(matrix), -matrix.min(axis=axes, keepdims=True, initial=0)
    least = largest(np.broadcast_to(floor, (len(matrix), 1, matrix.shape[2])))
    least = np.maximum(least, _SMALLEST_SCALE)
    if symmetric and below.any():
        scale = np.maximum(above, below) / 127
        if paired:
            scale = np.maximum(scale, largest(np.abs(np.add(*_pairs(matrix)))) / PAIR_LIMIT)
        scale = np.maximum(scale, least).astype(np.float32)
        return IntGrid(scale, np.zeros(scale.shape, np.int8), -127, 127, paired)
    zero = np.rint(255 * below / np.maximum(above + below, _SMALLEST_SCALE))
    zero = np.full_like(zero, np.rint(np.median(zero))) if one_zero else zero
    zero = zero.clip(int(below.any()), 255 - int(above.any()))
    scale = np.maximum(above / np.maximum(255 - zero, 1), below / np.maximum(zero, 1))
    return IntGrid(np.maximum(scale, least).astype(np.float32), zero.astype(np.uint8), 0, 255)
