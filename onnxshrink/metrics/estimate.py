"""Estimating lost accuracy without labels.

If the original's probabilities are right, a sample loses ``p[old answer] - p[new answer]``. On a
hundred samples few answers change, so the mean of that is mostly luck. Two steadier things decide
it: how the original's margins are spread, and how large the errors are at each margin. So margins
are drawn from a kernel density estimate, and each is tried with the errors of the samples nearest
to it.
"""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from scipy import special

from onnxshrink.arrays import Array
from onnxshrink.metrics.base import jackknife

#: How far the estimate is off, as a share of it, even on endless samples.
MODEL_ERROR = 0.5
_RIVALS = 8
_NEIGHBOURS = 8  # On each side.
_DRAWS = 1 << 15
_LARGEST = 1e4
_SURER = 2.0  # On the logits.


def margins(old: Array, new: Array) -> tuple[Array, Array]:
    """By how much the original's answer leads its closest rivals, in both models' logits."""
    answer = old.argmax(axis=1)[:, None]
    before, after = (np.take_along_axis(z, answer, axis=1) - z for z in (old, new))
    closeness = np.minimum(before, after)
    np.put_along_axis(closeness, answer, np.inf, axis=1)
    count = min(_RIVALS, old.shape[1] - 1)
    rivals = np.argpartition(closeness, count - 1, axis=1)[:, :count]
    order = np.take_along_axis(before, rivals, axis=1).argsort(axis=1)
    rivals = np.take_along_axis(rivals, order, axis=1)
    return np.take_along_axis(before, rivals, axis=1), np.take_along_axis(after, rivals, axis=1)


def estimate_loss(before: Array, after: Array) -> tuple[float, float]:
    """The points lost, and the standard error from sampling, for the results of :func:`margins`."""

    def loss(rows: Sequence[int]) -> float:
        return _loss(before[list(rows)], after[list(rows)])

    return _loss(before, after), jackknife(len(before), loss)


def doubt(before: Array, after: Array) -> float:
    """How much more is lost if the original is right more often than its probabilities say.

    Label smoothing, mixup and weight decay all make a model modest in that way.
    """
    return max(_loss(before, after, _SURER) - _loss(before, after), 0.0)


def _loss(before: Array, after: Array, sureness: float = 1.0) -> float:
    before, after = (a.astype(np.float64).clip(-_LARGEST, _LARGEST) for a in (before, after))
    order = before[:, 0].argsort()
    before, after, count = before[order], after[order], len(before)
    margin = before[:, 0]
    # Logits that merely shrink change no answer, and must not count as errors.
    slope = np.clip(margin @ after[:, 0] / (margin @ margin + 1e-30), 0.25, 4)
    errors = after / slope - before

    spread = min(margin.std(), np.subtract(*np.percentile(margin, [75, 25])) / 1.34)
    bandwidth = 0.9 * spread * count**-0.2  # Silverman's rule. Margins reflect at zero.
    # Evenly spaced quantiles, not random ones, whose noise would swell the standard error.
    each = int(np.clip(_DRAWS // count, 1, 64))
    drawn = np.abs(margin[:, None] + bandwidth * special.ndtri((np.arange(each) + 0.5) / each))
    window = min(2 * _NEIGHBOURS, count)
    first = (np.searchsorted(margin, drawn) - _NEIGHBOURS).clip(0, count - window)
    reach = sliding_window_view(-errors.min(axis=1), window).max(axis=1)
    at_risk = np.nonzero(drawn < reach[first])

    leads = before[at_risk[0]] + (drawn - margin[:, None])[at_risk][:, None]
    leads, errors = (np.pad(a, ((0, 0), (1, 0))) for a in (leads, errors))
    if not len(leads):
        return 0.0
    chances, rows = special.softmax(-sureness * leads, axis=1), np.arange(len(leads))
    lost = 0.0
    for lender in range(window):
        answers = (leads + errors[first[at_risk] + lender]).argmin(axis=1)
        lost += float((chances[:, 0] - chances[rows, answers]).sum())
    return 100 * lost / int(drawn.size * window)
