"""Quantization grids: the values that a weight may take, ``r = S(q - Z)``.

**The pair rule.** On x86 without VNNI, the kernels for uint8 activations and int8 weights add the
products of rows ``2j`` and ``2j + 1`` in int16, and clamp. Since ``255 * 128 < 2**15``, no input
can saturate when ``|q[2j] + q[2j + 1]| <= 128``. A *paired* grid holds that rule.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, cast

import numpy as np

from onnxshrink.utils.arrays import Array

#: Takes row ``k`` of a matrix, as ``(groups, outputs)``, to the grid. Each row is asked for once.
type Snap = Callable[[int, Array], Array]

PAIR_LIMIT = 128


@dataclass(frozen=True)
class QuantParams:
    """Whole multiples of a scale, for a ``(groups, inputs, outputs)`` matrix."""

    scale: Array  #: float32, ``(groups, blocks, outputs)`` or ``(1, 1, 1)``.
    zero: Array  #: In the shape of ``scale`` and the type of the codes.
    low: int
    high: int
    paired: bool = False
    block: int = 0  #: The inputs that share a scale, or fewer in the last block; 0 for all.
    magnitudes: tuple[int, ...] = ()  #: If given, only these and their negatives are codes.
    coded: bool = False  #: Whether frequent codes are stored in fewer bits than rare ones.
    pinned: bool = False  #: Whether training must leave the scales alone.

    @property
    def levels(self) -> Array:
        """The legal codes, in rising order."""
        levels = np.arange(self.low, self.high + 1).astype(self.zero.dtype)
        return levels[np.isin(np.abs(levels), self.magnitudes)] if self.magnitudes else levels

    @property
    def bits(self) -> int:
        return (len(self.levels) - 1).bit_length()

    @property
    def narrow(self) -> bool:
        """Whether a file packs its codes into less than a byte each."""
        return self.coded or self.bits < 8

    @property
    def fits_kernels(self) -> bool:
        """Whether the integer kernels take these codes, and cannot saturate on them."""
        safe = self.paired or self.low == 0 or 2 * max(self.high, -self.low) <= PAIR_LIMIT
        return safe and self.zero.itemsize == 1 and not self.block

    def _by_row(self, array: Array, like: Array) -> Array:
        return np.repeat(array, self.block, axis=1)[:, : like.shape[1]] if self.block else array

    def _round(self, steps: Array, low: Array | int, high: Array | int) -> Array:
        if not self.magnitudes:
            rounded: Array = np.rint(steps)
            np.minimum(np.maximum(rounded, low, out=rounded), high, out=rounded)
            return rounded
        sizes = np.array(self.magnitudes, np.float32)
        nearest = sizes[np.searchsorted((sizes[1:] + sizes[:-1]) / 2, np.abs(steps), "right")]
        return np.where(steps < 0, -nearest, nearest)

    def encode(self, matrix: Array) -> Array:
        """The nearest legal codes."""
        exact = matrix / self._by_row(self.scale, matrix)
        exact += self._by_row(self.zero, matrix)
        codes = self._round(exact, self.low, self.high)
        if self.paired:
            first, second = pairs(codes)
            total = first + second
            broken = np.nonzero(np.abs(total) > PAIR_LIMIT)
            bound = np.sign(total[broken]) * PAIR_LIMIT
            wanted = [half[broken] for half in pairs(exact)]
            split = np.rint((bound + wanted[0] - wanted[1]) / 2)
            first[broken] = split.clip(
                np.maximum(self.low, bound - self.high), np.minimum(self.high, bound - self.low)
            )
            second[broken] = bound - first[broken]
        return codes.astype(self.zero.dtype)

    def decode(self, codes: Array) -> Array:
        values: Array = codes.astype(np.float32) - self._by_row(self.zero, codes)
        values *= self._by_row(self.scale, codes)
        return values

    def nearest(self, matrix: Array) -> Array:
        return self.decode(self.encode(matrix))

    def snapper(self) -> Snap:
        """Rounds one matrix row by row, in any order. The later row of a pair gives way."""
        zero = self.zero.astype(np.float32)
        low, high = self.low - zero, self.high - zero
        waiting: dict[int, Array] = {}

        def snap(k: int, row: Array) -> Array:
            block = k // self.block if self.block else 0
            scale = self.scale[:, block]
            steps = self._round(row / scale, low[:, block], high[:, block])
            if (partner := waiting.pop(k ^ 1, None)) is not None:
                steps = np.minimum(np.maximum(steps, -PAIR_LIMIT - partner), PAIR_LIMIT - partner)
            elif self.paired:
                waiting[k] = steps
            values: Array = steps * scale
            return values

        return snap


def whole_blocks(matrix: Array, block: int) -> Array:
    """The matrix, padded with rows of zeros to a whole number of blocks."""
    return np.pad(matrix, [(0, 0), (0, -matrix.shape[1] % block), (0, 0)])


def bias_codes[ArrayOrTensor: Any](
    bias: ArrayOrTensor, step: ArrayOrTensor, bits: int = 32
) -> ArrayOrTensor:
    """A bias as the whole multiples of ``step`` that an integer kernel adds to its sums."""
    return cast(ArrayOrTensor, (bias / step).round().clip(-(2 ** (bits - 1)), 2 ** (bits - 1) - 1))


def pairs[ArrayOrTensor: Any](matrix: ArrayOrTensor) -> tuple[ArrayOrTensor, ArrayOrTensor]:
    """Views of the even and the odd rows that the pair rule binds."""
    end = matrix.shape[1] // 2 * 2
    return matrix[:, 0:end:2], matrix[:, 1:end:2]
