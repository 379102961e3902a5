"""Choosing the stages of a cascade and their thresholds together.

For a price of accuracy, a cascade should have the least mean of time plus price times loss. Stages
are added while that falls, and each one's threshold is set with the others held. Every sample
counts with the answer of a head that was fitted without it.
"""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from scipy import optimize, special

from onnxshrink.data.labels import as_logits
from onnxshrink.evaluation.metrics.decisions import RARE
from onnxshrink.layers import cost
from onnxshrink.solve.ridge import Fit
from onnxshrink.utils.arrays import Array

from .stages import Stage, Stages

#: For some stages, by their place among all, the lead above which each answers.
type Thresholds = dict[int, float]

_NEAR = 0.96  # The share of the samples whose features count as like the others'.
_ODD_DETAIL = 0.005  # This share of the images counts as too blurred, and as many as too noisy.
_PRICES = np.geomspace(1500, 5, 32)  # The model's time, in runs, that one lost answer is worth.
_MOST_STAGES, _WORTH_A_STAGE = 4, 0.02  # A further stage must save this share of the time.
_STRETCHES = (1.3, 1.2, 1.1, 1.0)  # These fill the gaps where the best plan changes its stages.
_FOLDS = 5
_HEAD_NODES, _READ = 20, 6  # The nodes of a head and its tests, and the time to read a weight.
_QUANTILES = (np.arange(32) + 0.5) / 32


@dataclass(frozen=True)
class Candidate:
    """A stage, and what it makes of each sample."""

    stage: Stage
    head: Fit  #: The stage's head, scaled to be as confident as the model.
    farthest: float  #: The distance from the samples' features up to which it answers.
    detail: tuple[float, float]  #: The least and the most detail of an image that it answers.
    leads: Array  #: Minus infinity for a sample that is outside a limit.
    losses: Array  #: The answers that each sample is expected to lose here.
    overhead: float  #: The time of the head and its tests, as a share of the model's.


class Aim(NamedTuple):
    """How a plan is made from some samples."""

    price: float
    stretch: float  #: The factor on the thresholds that are best at that price.


class Forecast(NamedTuple):
    time: float  #: The mean, as a share of the model's own.
    loss: float  #: The share of the answers that is expected to be lost.
    reached: Array  #: The share of the samples that reaches each stage, and last the model's end.


def candidate(stage: Stage, stages: Stages, exclusive: bool) -> Candidate:
    def decisions(scores: Array) -> Array:
        return scores if exclusive else as_logits(scores.reshape(-1, 1), probabilities=False)

    truth, cheap = decisions(stages.scores), decisions(stage.head.held_out)
    gain = _temperature(cheap, truth)
    rivals = np.argsort(cheap, axis=1)[:, :-3:-1]
    lead, margin = (-np.diff(np.take_along_axis(z, rivals, 1))[:, 0] for z in (gain * cheap, truth))
    chances, answers = special.softmax(truth, axis=1), truth.argmax(axis=1)
    counted = chances.max(axis=1) - np.take_along_axis(chances, rivals[:, :1], 1)[:, 0]
    # Few answers change, so half of each loss is that of all the stage's errors at its lead.
    errors = np.quantile(margin - lead, [0.001, 0.005, *_QUANTILES])
    weights = np.r_[0.002, 0.006, np.full(len(_QUANTILES), 1 / len(_QUANTILES))]
    expected = np.tanh(-(lead[:, None] + errors) / 2).clip(0) @ weights
    counts = np.bincount(answers)
    rarity = np.maximum(RARE * len(answers) / np.count_nonzero(counts) / counts[answers], 1)
    starts = stages.starts * (len(truth) // len(stages.scores))
    distances = stage.distance.of(stage.pooled)
    farthest = float(np.quantile(distances, _NEAR))
    least, most = np.quantile(stage.detail, [_ODD_DETAIL, 1 - _ODD_DETAIL])
    near = (distances < farthest) & (least <= stage.detail) & (stage.detail <= most)
    # Few samples lie between the classes, so they cannot show what answering there would cost.
    leads = np.minimum.reduceat(lead, starts)
    near &= leads > max(float(np.quantile(leads, 1 - _NEAR)), float(np.std(margin - lead)))
    head = Fit(*(gain * each for each in stage.head))
    tokens = len(stages.scores) / len(starts)
    work = head.weight.size * max(tokens, _READ) + _READ * stage.distance.directions.size
    return Candidate(
        stage,
        head,
        farthest,
        (least, most),
        np.where(near, leads, -np.inf),
        np.add.reduceat((rarity * counted + expected) / 2, starts),
        (_HEAD_NODES * cost.NODE + work) / stages.time,
    )


def _temperature(cheap: Array, truth: Array) -> float:
    """The factor that makes the surer half of the cheap answers as confident as the model's."""

    def confidence(logits: Array) -> Array:
        found: Array = special.softmax(logits, axis=1).max(axis=1)
        return found

    surer = np.argsort(confidence(cheap))[len(cheap) // 2 :][:: len(cheap) // 2048 + 1]
    wanted = confidence(truth[surer]).mean()
    found = optimize.minimize_scalar(
        lambda gain: abs(confidence(gain * cheap[surer]).mean() - wanted) + 0.01 * abs(gain - 1),
        bounds=(0.5, 2),
        options={"xatol": 0.01},
    )
    return float(found.x)


def _stretched(plan: Thresholds, factor: float) -> Thresholds:
    return {index: round(factor * lead, 2) for index, lead in plan.items()}


class Planner:
    """``slowest`` is the most time that a sample may take, as a share of the model's own."""

    def __init__(self, candidates: Sequence[Candidate], stages: Stages, slowest: float) -> None:
        self._candidates, self._stages, self._slowest = candidates, stages, slowest
        self._weights = stages.lengths / stages.lengths.mean()
        self._orders = [np.argsort(-each.leads) for each in candidates]
        self._times: dict[tuple[int, ...], Array] = {}

    def plans(self) -> Iterator[tuple[Aim, Thresholds]]:
        """The best plans for ever lower prices, each led up to by more cautious ones."""
        for price in _PRICES:
            plan = self._plan(price, np.ones(len(self._weights), bool))
            yield from ((Aim(price, x), _stretched(plan, x)) for x in _STRETCHES)

    def cross_validated(self, aim: Aim) -> Array:
        """For each sample, the candidate that answers it under a plan made without it, or -1."""
        folds = np.arange(len(self._weights)) % _FOLDS
        found = np.empty(len(folds), int)
        for fold in range(_FOLDS):
            plan = _stretched(self._plan(aim.price, folds != fold), aim.stretch)
            ends, _ = self._ends(plan, order := sorted(plan))
            found[folds == fold] = np.array([*order, -1])[ends[folds == fold]]
        return found

    def _plan(self, price: float, seen: Array) -> Thresholds:
        best, least = dict[int, float](), float(self._weights[seen].mean())
        for _ in range(_MOST_STAGES):
            more = (best | {x: np.inf} for x in range(len(self._candidates)) if x not in best)
            allowed = (x for x in more if self._time(x).sum() <= self._slowest)
            tried = (self._tuned(x, price, seen) for x in allowed)
            value, plan = min(tried, key=lambda each: each[0], default=(least, best))
            if value > least - _WORTH_A_STAGE:
                break
            best, least = plan, value
        return best

    def _time(self, plan: Thresholds) -> Array:
        """The time that each stage adds to those before it, and last that of the model's rest."""
        if (key := tuple(sorted(plan))) not in self._times:
            parts = [(self._candidates[x].stage.costs, self._candidates[x].overhead) for x in key]
            done, times = set[str](), []
            for costs, overhead in (*parts, (self._stages.costs, 0.0)):
                times.append(overhead + sum(t for name, t in costs.items() if name not in done))
                done.update(costs)
            self._times[key] = np.array(times)
        return self._times[key]

    def _ends(self, plan: Thresholds, order: list[int]) -> tuple[Array, Array]:
        """For each sample, the place in ``order`` of the stage that answers it, and its loss."""
        ends, losses = np.full(len(self._weights), len(order)), np.zeros(len(self._weights))
        for place, index in reversed(list(enumerate(order))):
            answers = self._candidates[index].leads > plan[index]
            ends[answers], losses[answers] = place, self._candidates[index].losses[answers]
        return ends, losses

    def forecast(self, plan: Thresholds) -> Forecast:
        ends, losses = self._ends(plan, sorted(plan))
        reached = np.array([np.mean(ends >= place) for place in range(len(plan) + 1)])
        time = np.mean(self._weights * self._time(plan).cumsum()[ends])
        return Forecast(float(time), float(losses.mean()), reached)

    def _tuned(self, plan: Thresholds, price: float, seen: Array) -> tuple[float, Thresholds]:
        """The objective on the ``seen`` samples, and the plan with each threshold set in turn."""
        order, spent = sorted(plan), self._time(plan).cumsum()
        for index in reversed(plan):
            own, place = self._candidates[index], order.index(index)
            ranked = self._orders[index][seen[self._orders[index]]]
            ends, losses = self._ends(plan | {index: np.inf}, order)
            gains = self._weights * (spent[ends] - spent[place]) + price * (losses - own.losses)
            gains = np.where(np.isfinite(own.leads), np.where(ends > place, gains, 0), -np.inf)
            if (totals := gains[ranked].cumsum()).max() <= 0:
                return np.inf, plan
            last = float(own.leads[ranked[totals.argmax()]])
            plan = plan | {index: math.floor(100 * last - 1e-3) / 100}
        ends, losses = self._ends(plan, order)
        return float(np.mean((self._weights * spent[ends] + price * losses)[seen])), plan
