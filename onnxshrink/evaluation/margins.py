"""How much accuracy a change of the logits costs, estimated without labels.

If the original's probabilities are right, a changed answer loses ``p[old] - p[new]``. Few answers
change, so a count of them is mostly luck. Two steadier things decide the loss: how the original's
margins are spread, and how large the logit errors are. So each decision's own error is tried at all
the margins that a decision like it could have had, weighted by a kernel density estimate.

The pessimistic figure allows for two things that no number of samples would show:

- The original may be right more often than its probabilities say, as after label smoothing.
- It may have been trained on the samples, which pushes their margins away from zero. A share of
  the decisions is therefore taken to be harder, with the errors that harder decisions have.
"""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import numpy as np
from scipy import special

from onnxshrink.utils.arrays import Array

RIVALS = 8
_LARGEST = 1e4  # Margins are cut here, so that a masked class is no infinity.
_NODES = 12  # Points at which the integral over margins is evaluated.
#: Scores of an unknown temperature are scaled up until their median margin is at least this.
_LEAST_MEDIAN = 1.5
#: The factor on the logits in the pessimistic figure, by the model's mean confidence. An unsure
#: model may be modest. One that is sure of every sample has learnt them by heart, and is
#: overconfident on the harder ones.
_CONFIDENCE, _FACTOR = (0.9, 0.98, 0.995), (2.0, 1.0, 0.5)
_MOST_GROWTH = 10.0  # The most that an error grows from its own margin to the margin 0.
#: The share of decisions whose margin, in the pessimistic figure, is uniform from 0 to their own.
_HARDER = 0.15
_LEAST_FOR_A_TREND = 8
_USUAL_CHANGE = 0.35  # The share of a decision that an early answer loses if it is another.

#: The distribution function of a decision's possible margins, from some margins and its own.
type _Density = Callable[[Array, Array], Array]


class Margins(NamedTuple):
    """By how much the original's answer leads its closest rivals: ``(decisions, rivals)``."""

    before: Array
    after: Array  #: The same leads in the result's logits.
    early: Array  #: Whether a cheap stage of a cascade has taken the decision.

    def take(self, rows: Array) -> Margins:
        return Margins(*(each[rows] for each in self))

    def rescaled(self) -> Margins:
        """The margins without the factor that is common to all, which changes no answer."""
        old, new = self.before[:, 0], self.after[:, 0]
        real = (old < _LARGEST) & ~self.early
        slope = np.clip(old[real] @ new[real] / (old[real] @ old[real] + 1e-30), 0.25, 4)
        scaled = (self.before < _LARGEST) & ~self.early[:, None]
        return self._replace(after=np.where(scaled, self.after / slope, self.after))


class Risks(NamedTuple):
    """What each decision loses, as a share of one decision."""

    expected: Array  #: The accuracy that is lost.
    pessimistic: Array
    changed: Array  #: The chance that the answer changes.


def margins(old: Array, new: Array, early: Array | bool = False) -> Margins:
    """The margins in both models' ``(decisions, classes)`` logits, closest rival first."""
    answer = old.argmax(axis=1)[:, None]
    before, after = (np.take_along_axis(z, answer, axis=1) - z for z in (old, new))
    closeness = np.minimum(before, after)
    np.put_along_axis(closeness, answer, np.inf, axis=1)
    count = min(RIVALS, old.shape[1] - 1)
    rivals = np.argpartition(closeness, count - 1, axis=1)[:, :count]
    order = np.take_along_axis(before, rivals, axis=1).argsort(axis=1)
    rivals = np.take_along_axis(rivals, order, axis=1)
    leads = (np.take_along_axis(each, rivals, axis=1) for each in (before, after))
    before, after = (each.astype(np.float64).clip(-_LARGEST, _LARGEST) for each in leads)
    return Margins(before, after, np.broadcast_to(early, len(old)))


def risks(found: Margins, harder: Array | bool = True, mirror: bool = True) -> Risks:
    """``harder`` marks the decisions that training on the samples may have made look easy.

    With ``mirror``, a small error counts half with either sign, which halves the noise. That is
    right for a sum over all classes, where a bias costs on one side of a boundary only.
    """
    before, margin = found.before, found.before[:, 0]
    if not len(margin):
        return Risks(margin, margin, margin)
    median = max(float(np.median(margin)), 1e-12)
    quartiles = float(np.subtract(*np.percentile(margin, [75, 25])))
    spread = max(min(float(margin.std()), quartiles / 1.34), 0.25 * median)
    bandwidth = 0.9 * spread * len(margin) ** -0.2  # Silverman's rule.
    sureness = max(_LEAST_MEDIAN / median, 1)
    confidence = np.mean(1 / (1 + np.exp(-sureness * before).sum(axis=1)))
    surer = sureness * float(np.interp(confidence, _CONFIDENCE, _FACTOR))
    harder, errors = harder & ~found.early, (found.after - before) * ~found.early[:, None]

    def kernel(edges: Array, own: Array) -> Array:
        """A kernel density's distribution, reflected at zero since no margin is negative."""
        return np.asarray(sum(special.ndtr((edges + side * own) / bandwidth) for side in (1, -1)))

    def uniform(edges: Array, own: Array) -> Array:
        return np.asarray(np.minimum(edges / np.maximum(own, bandwidth), 1))

    def tried(errors: Array, density: _Density, rows: Array | slice) -> Array:
        integral = partial(_integral, before[rows], density, bandwidth, (sureness, surer))
        total, small = integral(errors[rows]), errors[rows].clip(-bandwidth, bandwidth)
        return (total + (integral(-small) - integral(small)) / 2 if mirror else total).clip(0)

    expected, pessimistic, changed = tried(errors, kernel, slice(None))
    pessimistic = np.maximum(pessimistic, expected)
    grown = errors * _growth(margin, errors[:, 0], harder)[:, None]
    pessimistic[harder] += _HARDER * (tried(grown, uniform, harder)[1] - pessimistic[harder]).clip(
        0
    )
    if found.early.any():
        counted = _counted(found.take(found.early), (sureness, surer))
        expected[found.early], pessimistic[found.early], changed[found.early] = counted
    return Risks(expected, pessimistic, changed)


def _counted(found: Margins, factors: tuple[float, float]) -> Risks:
    """The losses of early answers as they are: at a smaller margin they would be handed over.

    A draw may hold no changed answer by luck. The worst decision is therefore taken to lose at
    least as much as a usual change, unless errors of twice their size would still change none.
    """
    rows, winner = np.arange(len(found.before)), found.after.argmin(axis=1)
    lead, odds = found.after[rows, winner], np.exp(-np.multiply.outer(factors, found.before))
    expected, pessimistic = (lead < 0) * (1 - odds[:, rows, winner]) / (1 + odds.sum(axis=2))
    pessimistic = np.maximum(pessimistic, expected)
    error = np.sqrt(np.mean(np.square(found.after - found.before)[rows, winner])) + 1e-30
    unseen = _USUAL_CHANGE * min(special.ndtr(-np.abs(lead) / (2 * error)).sum(), 1)
    worst = pessimistic.argmax() if pessimistic.any() else lead.argmin()
    pessimistic[worst] = max(pessimistic[worst], unseen)
    return Risks(expected, pessimistic, (lead < 0).astype(float))


def _growth(margin: Array, errors: Array, rows: Array) -> Array:
    """By how much each error would be larger at the margin 0.

    A transformer's logits saturate, so that the errors of sure answers are a tenth of those that
    decide anything. The trend of the errors over the margins shows that.
    """
    rows = rows & (margin < _LARGEST) & (errors != 0)
    if rows.sum() < _LEAST_FOR_A_TREND or not np.ptp(margin[rows]):
        return np.ones(len(margin))
    centred = margin[rows] - margin[rows].mean()
    slope = centred @ np.log(np.abs(errors[rows])) / (centred @ centred)
    return np.asarray(np.exp(np.clip(-slope * margin, 0, np.log(_MOST_GROWTH))))


def _integral(
    before: Array, density: _Density, bandwidth: float, factors: tuple[float, float], errors: Array
) -> Array:
    """Each decision's loss for two factors on the logits, and its chance to change.

    All three are integrated over the margins that the decision could have had.
    """
    gaps = before - before[:, :1]
    reach = (-errors - gaps).max(axis=1)  # The largest margin that the errors overturn.
    found = np.zeros((3, len(before)))
    at_risk = np.flatnonzero(reach > 0)
    for rows in np.array_split(at_risk, len(at_risk) // 8192 + 1):
        own = before[rows, :1]
        edges = np.minimum(reach[rows, None], own + 4 * bandwidth) * np.linspace(0, 1, _NODES + 1)
        weights = np.diff(density(edges, own))
        leads = gaps[rows, None] + (edges[:, 1:, None] + edges[:, :-1, None]) / 2
        winner = np.arange(len(rows)), slice(None), (gaps[rows] + errors[rows]).argmin(axis=1)
        for place, factor in enumerate(factors):
            odds = np.exp(-factor * leads)
            found[place, rows] = (weights * (1 - odds[winner]) / (1 + odds.sum(axis=2))).sum(axis=1)
        found[2, rows] = weights.sum(axis=1)
    return found
