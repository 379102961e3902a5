"""Fitting an integer grid to a matrix."""

from dataclasses import dataclass, replace

import numpy as np

from onnxshrink.solve.grids import PAIR_LIMIT, QuantParams, pairs, whole_blocks
from onnxshrink.utils.arrays import Array

SMALLEST_SCALE = 1e-24  # Times any activation scale, this is still a normal float32.
#: Bell-shaped weights, rounded in steps of this times their RMS, are coded in no bits at all.
_CODED_STEP = 4.6
_CLIPPINGS = 10


@dataclass(frozen=True)
class Format:
    """What kind of grid is wanted.

    A symmetric grid is signed, unless the matrix has no negative entry, and at 8 bits has no -128.
    An asymmetric one is unsigned, and its kernels cannot saturate.
    """

    bits: float = 8
    coded: bool = False  #: Codes of variable length, of about ``bits`` bits on average.
    symmetric: bool = True
    per_channel: bool = True
    block: int = 0
    paired: bool = False
    one_zero: bool = False  #: Whether all channels must share their zero point.
    signed: bool = False  #: Whether a symmetric grid is signed even without negative entries.
    pow2: bool = False  #: Whether scales must be powers of two.


def coded_step(bits: float) -> float:
    """The step, as a share of the weights' RMS, at which their codes take about this many bits."""
    return float(_CODED_STEP * 2**-bits)


def shortened(scale: Array) -> Array:
    """The scale rounded away from zero to what bfloat16 holds, which halves its bytes."""
    mantissa, exponent = np.frexp(np.abs(scale))
    short: Array = np.copysign(np.ldexp(np.ceil(mantissa * 256) / 256, exponent), scale)
    return short.astype(np.float32)


def power_of_two(scale: Array) -> Array:
    """The scale rounded away from zero to a power of two."""
    power: Array = np.copysign(np.exp2(np.ceil(np.log2(np.abs(scale, dtype=float)))), scale)
    return power.astype(np.float32)


def fit_int_grid(
    matrix: Array, form: Format, floor: Array | float = 0.0, importance: Array | float = 1.0
) -> QuantParams:
    """The grid for a matrix. No scale falls below ``floor``, given per channel.

    From 8 bits up, and if coded, it spans the matrix. A narrower one clips where that lowers the
    squared error, in which each input counts by its ``importance``: ``(groups, inputs, 1)``.
    """
    groups, inputs, outputs = matrix.shape
    if form.block:
        weights = np.broadcast_to(importance, (groups, inputs, 1))
        matrix, weights = (
            whole_blocks(a, form.block).reshape(-1, form.block, a.shape[2])
            for a in (matrix, weights)
        )
        grid = _fit(matrix, form, 0.0, weights)
        scale, zero = (a.reshape(groups, -1, outputs) for a in (grid.scale, grid.zero))
        return replace(grid, scale=scale, zero=zero, block=form.block)
    return _fit(matrix, form, floor, importance)


def _fit(
    matrix: Array, form: Format, floor: Array | float, importance: Array | float
) -> QuantParams:
    axes = 1 if form.per_channel else None
    least = np.broadcast_to(floor, (len(matrix), 1, matrix.shape[2]))
    least = np.maximum(least.max(axis=axes, keepdims=True), SMALLEST_SCALE)
    if form.coded:
        size = np.sqrt(np.square(matrix).mean(axis=axes, keepdims=True))
        least = np.maximum(least, coded_step(form.bits) * size)
    grid = _spanning(matrix, form, axes)

    def at(share: float) -> QuantParams:
        scale = np.copysign(np.maximum(share * np.abs(grid.scale), least), grid.scale)
        tidy = power_of_two if form.pow2 else shortened if grid.narrow else np.float32
        return replace(grid, scale=np.asarray(tidy(scale)))

    if grid.bits >= 8:
        return at(1)
    best, lowest = at(1).scale, np.array(np.inf)
    # Few values in a block leave little to clip; few levels make much worth clipping.
    deepest = max(0.1 * grid.bits, 0.2) + (0.3 if form.block else 0)
    for trial in map(at, np.geomspace(1, min(deepest, 0.9), _CLIPPINGS)):
        error = (np.square(trial.nearest(matrix) - matrix) * importance).sum(axes, keepdims=True)
        best, lowest = np.where(error < lowest, trial.scale, best), np.minimum(error, lowest)
    return replace(grid, scale=best)


def _spanning(matrix: Array, form: Format, axes: int | None) -> QuantParams:
    def largest(values: Array) -> Array:
        top: Array = values.max(axis=axes, keepdims=True, initial=0)
        return top

    bits = 8 if form.coded else int(form.bits)
    size, paired = (1, form.paired and bits == 8) if bits <= 8 else (2, False)
    above, below = largest(matrix), -matrix.min(axis=axes, keepdims=True, initial=0)
    if form.symmetric and (form.signed or below.any()):
        high = 2 ** (bits - 1) - 1
        low = -high - 1 if bits < 8 else -high
        scale = np.maximum(above / high, below / -low)
        if form.block:  # A negative scale gives the extra level to the side that needs it.
            flipped = np.maximum(below / high, above / -low)
            scale = np.where(flipped < scale, -flipped, scale)
        if paired:
            scale = np.maximum(scale, largest(np.abs(np.add(*pairs(matrix)))) / PAIR_LIMIT)
        zero = np.zeros(scale.shape, f"i{size}")
    else:
        low, high, paired = 0, 2**bits - 1, False
        zero = np.rint(high * below / np.maximum(above + below, SMALLEST_SCALE))
        zero = np.full_like(zero, np.rint(np.median(zero))) if form.one_zero else zero
        zero = zero.clip(int(below.any()), high - int(above.any()))
        scale = np.maximum(above / np.maximum(high - zero, 1), below / np.maximum(zero, 1))
        zero = zero.astype(f"u{size}")
    return QuantParams(scale, zero, low, high, paired, coded=form.coded, pinned=form.pow2)
