"""Tell a designed table from a learned weight by its numbers."""

import numpy as np

from onnxshrink.utils.arrays import Array

_MASK_LEVEL = 1e4  # BERT masks with -10000, later models with the lowest float.
_PROBES = 32
_SHORTEST_WAVE = 4


def is_table(array: Array) -> bool:
    """Whether an array is a mask, a grid of anchors or strides, a filter bank or a set of waves."""
    if not array.size:
        return True
    low, high = float(array.min()), float(array.max())
    if not -_MASK_LEVEL < low <= high < np.inf:
        return True
    if low == high:
        return False
    if low >= 0 and not (array % 0.5).any():
        return True
    if array.ndim < 2:
        return False
    if low >= 0 and np.count_nonzero(array) < array.size / 2:
        return True
    if _is_tiny_basis(array):
        return True
    by_first, by_last = array.reshape(len(array), -1), array.reshape(-1, array.shape[-1])
    return any(_are_waves(rows) for rows in (by_first, by_first.T, by_last, by_last.T))


def _is_tiny_basis(array: Array) -> bool:
    """Cosines of two or three points are too short to oscillate, but take only a few values."""
    if array.ndim > 2 or array.size >= _SHORTEST_WAVE**2:
        return False
    on_levels = np.isclose(np.abs(array), 1) | np.isclose(array, -0.5, atol=1e-6)
    return bool(on_levels.all() and (np.allclose(array[0], 1) or np.allclose(array[:, 0], 1)))


def _are_waves(rows: Array) -> bool:
    """Whether the rows are sinusoids, as in DFT bases and rotary or sinusoidal position tables."""
    if rows.shape[1] < _SHORTEST_WAVE:
        return False
    probes = rows[:: max(len(rows) // _PROBES, 1)].astype(np.float64)
    # In a windowed basis the wave of frequency zero, which comes first, is the window itself.
    window = np.abs(probes[0]) > 0.05 * np.abs(probes[0]).max()
    return _oscillate(probes) or _oscillate(probes[:, window] / probes[0, window])


def _oscillate(rows: Array) -> bool:
    """Sinusoids, and only they, satisfy x[t - 1] + x[t + 1] = c x[t] for some c of their own."""
    if rows.shape[1] < _SHORTEST_WAVE:
        return False
    middle, sides = rows[:, 1:-1], rows[:, :-2] + rows[:, 2:]
    energy = (middle**2).sum(1)
    live = energy > 1e-12 * energy.max()
    c = (middle * sides).sum(1)[live] / energy[live]
    if len(c) < 2 or np.ptp(c) < 1e-3:
        return False
    return bool(((sides[live] - c[:, None] * middle[live]) ** 2).sum() < 1e-5 * energy.sum())
