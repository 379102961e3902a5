"""Estimating lost accuracy without labels.

If the original's probabilities are right, a sample loses ``p[old answer] - p[new answer]``. On a
hundred samples few answers change, so the mean of that is mostly luck. But samples with like
margins suffer like errors, so each sample is also tried with the errors of its neighbours.
"""

from __future__ import annotations

import numpy as np
from scipy import special

from onnxshrink.arrays import Array
from onnxshrink.metrics.base import standard_error

#: How far the estimate is off, as a share of it, even on endless samples.
MODEL_ERROR = 0.5
_RIVALS = 8
_NEIGHBOURS = 8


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
    """The points lost, and the standard error from sampling."""
    order = before[:, 0].argsort()
    before, after = before[order].clip(None, 1e4), after[order].clip(-1e4, 1e4)
    lead = np.pad(before, ((0, 0), (1, 0)))
    chances = special.softmax(-lead, axis=1)
    errors = np.pad(after - before, ((0, 0), (1, 0)))
    rows = np.arange(len(lead))
    losses = np.zeros(len(lead))
    for shift in range(-_NEIGHBOURS, _NEIGHBOURS + 1):
        answers = (lead + errors[(rows + shift).clip(0, len(lead) - 1)]).argmin(axis=1)
        losses += chances[:, 0] - chances[rows, answers]
    losses *= 100 / (2 * _NEIGHBOURS + 1)
    return float(losses.mean()), standard_error(losses)
