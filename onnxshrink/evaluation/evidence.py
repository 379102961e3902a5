"""Evidence: per-sample losses from a metric, and the scores that they come to."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import NamedTuple

import numpy as np

from onnxshrink.evaluation.bounds import interval
from onnxshrink.utils.arrays import Array

_NOISE = 1e-9  # A limit of zero allows this much.


class Scale(NamedTuple):
    """What a drop is measured in."""

    name: str
    unit: str
    limit: float  #: The largest drop that is allowed.
    #: The drop to this power is the mean loss, and grows as the outputs' squared error does.
    power: float = 1.0

    def share(self, drop: float) -> float:
        """The share of the budget that a drop uses. Shares of independent errors add up."""
        return float(min(max(drop, 0.0) / max(self.limit, _NOISE), 1e100) ** self.power)

    def drop(self, share: float) -> float:
        return float(self.limit * share ** (1 / self.power))


class Change(NamedTuple):
    """A sample whose answer is not the original's."""

    sample: int
    size: float  #: How large the change is, by which changes are sorted.
    before: str
    after: str


@dataclass(frozen=True)
class Evidence:
    """The mean loss is ``sum(losses) / sum(weights)``. Entries of one sample are added first."""

    samples: Array  #: The number of the sample that each entry belongs to.
    losses: Array
    weights: Array | None = None  #: By default 1 for each entry.
    #: Takes the place of ``losses`` in the upper bound, where those may be too low on any number
    #: of samples.
    pessimistic: Array | None = None
    #: For a guard: a further check, with its own scale, of what the metric itself averages away.
    guard: Scale | None = None
    part: str = ""  #: The class or column. Of several on one scale, the worst is reported.
    bounded: bool = True  #: False for a check that goes by its estimate even after a search.
    to_drop: Callable[[float], float] | None = None  #: Turns the mean loss into a drop.
    estimated: bool = False  #: Whether the losses are inferred, for want of labels.
    before: float | None = None  #: The original's own score, where there is one.
    after: float | None = None
    agreement: float | None = None  #: Per cent of answers that stay the same.
    changes: Sequence[Change] | None = None  #: By default, the samples of the largest losses.

    def each_weight(self) -> Array:
        return np.ones(len(self.losses)) if self.weights is None else self.weights

    def drop(self, mean: float, scale: Scale) -> float:
        """What a mean loss comes to."""
        if self.to_drop is not None:
            return self.to_drop(mean)
        return math.copysign(abs(mean) ** (1 / scale.power), mean)


@dataclass(frozen=True)
class Score:
    """One check of one output."""

    output: str
    metric: str
    scale: Scale
    drop: float
    uncertainty: float = 0.0  #: One standard error of ``drop``.
    bound: float = math.inf  #: The upper confidence bound, never below ``drop``.
    floor: float = math.inf  #: What the bound would come to on endless samples.
    condition: str = ""  #: How the inputs were derived from the samples, if they were.
    part: str = ""
    evidence: Evidence | None = field(default=None, repr=False, compare=False)
    derived: bool = False  #: Whether the inputs are less real than the samples.

    @property
    def is_guard(self) -> bool:
        return self.scale.name != self.metric

    def share(self, bounded: bool) -> float:
        return self.scale.share(self.bound if bounded else self.drop)

    def describe(self, bounded: bool) -> str:
        where = ", ".join(filter(None, (self.output, self.part, self.condition)))
        if not math.isfinite(self.drop):
            return where
        amount = f"up to {self.bound:.2f}" if bounded else f"{self.drop:.2f}"
        return f"{amount} {self.scale.unit} ({where})"

    def largest_losses(self, count: int) -> list[Change]:
        """The samples with the largest drops of their own."""
        if (evidence := self.evidence) is None:
            return []
        losses, weights = (summed(evidence, x) for x in (evidence.losses, evidence.each_weight()))
        means = losses / np.where(weights, weights, np.inf)
        largest = [int(x) for x in np.argsort(-means)[:count] if means[x] > 0]
        drops = (evidence.drop(float(means[x]), self.scale) for x in largest)
        return [
            Change(sample, drop, "", f"{drop:.3g} {self.scale.unit}")
            for sample, drop in zip(largest, drops, strict=True)
        ]


def summed(evidence: Evidence, values: Array) -> Array:
    """The values summed by sample."""
    found: Array = np.bincount(evidence.samples, values.astype(np.float64))
    return found


def score_of(evidence: Evidence, output: str, metric: str, scale: Scale, risk: float) -> Score:
    """The score of some evidence. ``risk`` is the chance that the real drop is above its bound."""
    losses, pessimistic = evidence.losses, evidence.pessimistic
    weights = summed(evidence, evidence.each_weight())
    plain = interval(summed(evidence, losses), weights, risk)
    high = plain if pessimistic is None else interval(summed(evidence, pessimistic), weights, risk)
    convert = partial(evidence.drop, scale=scale)
    drop = convert(plain.estimate)
    if not math.isfinite(drop):
        return Score(output, metric, scale, math.inf, part="it is not finite")
    bound, floor = (max(convert(each), drop) for each in (high.bound, high.estimate))
    if not evidence.bounded:
        bound = floor = drop
    uncertainty = convert(plain.estimate + plain.standard_error) - drop
    return Score(
        output, metric, scale, drop, uncertainty, bound, floor, "", evidence.part, evidence
    )


@dataclass(frozen=True)
class Assessment:
    """All scores of one model. The worst counts."""

    scores: Sequence[Score]
    early_share: float | None = None  #: For a cascade, the share of the samples answered early.

    def worst(self, bounded: bool) -> Score:
        return max(self.scores, key=lambda score: score.share(bounded))

    def share(self, bounded: bool = True) -> float:
        """The share of the budget that is used, by the upper bounds or by the estimates."""
        return max((score.share(bounded) for score in self.scores), default=0.0)

    def passes(self, bounded: bool) -> bool:
        """Whether every check is within its limit."""
        return self.share(bounded) <= 1
