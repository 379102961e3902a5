"""From per-sample losses to an estimate of their mean, and an upper confidence bound on it."""

import math
from typing import NamedTuple

import numpy as np
from scipy import special

from onnxshrink.utils.arrays import Array

#: The chance that a search's result is over budget, summed over all its looks at the test split.
RISK = 0.05
_FIRST_LOOK = 0.75  # The first look's share of the risk. Look k gets 1 / (k (k + 1)) of the rest.
_PRIOR = 3  # Imagined samples that are off by the mean, which only a handful of real ones feel.


class Interval(NamedTuple):
    estimate: float
    standard_error: float
    bound: float


def risk_of_look(look: int) -> float:
    """The share of ``RISK`` for a look at the test split, counted from 0 (alpha spending)."""
    return RISK * ((1 - _FIRST_LOOK) / (look * (look + 1)) if look else _FIRST_LOOK)


def interval(losses: Array, weights: Array | None = None, risk: float = RISK) -> Interval:
    """Estimate ``sum(losses) / sum(weights)`` of independent samples. Weights default to 1.

    Losses are skewed: a few samples hold most of them, and a draw that lacks those shows both too
    low a mean and too small a spread. Student's bound is therefore taken with one more sample like
    the worst, as Fay and Feuer do for weighted counts of rare events. For losses that cannot be
    negative it is taken on the cube root, which is nearly normal (Wilson and Hilferty).
    """
    weights = np.ones(len(losses)) if weights is None else weights
    if not np.isfinite(losses).all():
        return Interval(math.inf, 0.0, math.inf)
    used = (losses != 0) | (weights != 0)
    count, total = int(used.sum()), float(weights.sum())
    if not total:
        return Interval(0.0, 0.0, 0.0)
    estimate = float(losses.sum()) / total
    influence = (losses[used] - estimate * weights[used]) / total
    variance = float(influence @ influence) * count / max(count - 1, 1)
    # One or two samples show no spread, so the extra one is at least as large as their mean.
    each = abs(estimate) / count
    worst = max(float(influence.max()), each)
    centre, spread = estimate + worst, math.sqrt(variance + worst**2 + _PRIOR * each**2)
    margin = float(special.stdtrit(max(count - 1, 2), 1 - risk)) * spread
    if centre > 0 and losses.min() >= 0:
        return Interval(estimate, math.sqrt(variance), centre * (1 + margin / centre / 3) ** 3)
    return Interval(estimate, math.sqrt(variance), centre + margin)
