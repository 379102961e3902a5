"""What the metrics of class scores share: reading logits, and the decisions taken from them."""

import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, NamedTuple, Self

import numpy as np
from scipy import special

from onnxshrink.data.labels import IGNORED, as_logits, class_labels
from onnxshrink.evaluation.bounds import interval
from onnxshrink.evaluation.evidence import Evidence, Scale, summed
from onnxshrink.evaluation.margins import Margins, Risks, margins, risks
from onnxshrink.evaluation.metrics.base import Metric, joined
from onnxshrink.evaluation.pairs import Pair, row_count
from onnxshrink.layers.exits import EARLY
from onnxshrink.utils.arrays import Array

#: With fewer labels, a single sample moves the count by more than half a point.
ENOUGH_LABELS = 200
#: Labels are trusted if the original gets this far from chance towards all right.
ABOVE_CHANCE = 0.2
#: A class is rare below this share of the mean size of the classes.
RARE = 0.25
_MODEL_ERROR = 0.5  # How far an estimate without labels is off, as a share of it.
_MOST_COUNTED = 0.75  # The largest weight of the labels in the bound. Training may have seen them.
_CLASS = Scale("worst class", "points of its recall", 5.0)
_FALSE_ALARMS = Scale("false alarms", "% of a rare class", 10.0)
_CALIBRATION = Scale("calibration", "points of probability", 3.0)
_RARE_CALIBRATION = Scale("rare calibration", "points of probability", 10.0)
_OWN_CHECK, _COMMON_CHECK = 10, 30  # The decisions from which a rare or a common class has its own.
_MOST_DECISIONS, _LEAST_PER_SAMPLE = 1 << 17, 512


class Rows(NamedTuple):
    """One entry for each decision: a sample's class, a token's tag, a pixel's, or one label."""

    sample: Array
    place: Array  #: The decision's place within its sample.
    old: Array  #: The original's answer.
    new: Array
    rival: Array  #: The result's best other answer than the original's.
    label: Array
    old_confidence: Array  #: The probability of the model's own answer.
    new_confidence: Array
    before: Array  #: See ``Margins``.
    after: Array
    early: Array


def decide(
    old: Array, new: Array, sample: Array, place: Array, label: Array, early: Array | bool = False
) -> Rows:
    """The decisions in both models' ``(decisions, classes)`` logits."""
    old, new = np.nan_to_num(old), np.nan_to_num(new)
    answer = old.argmax(axis=1)
    others = np.where(np.arange(old.shape[1]) == answer[:, None], -np.inf, new)
    sure = [special.softmax(z, axis=1).max(axis=1) for z in (old, new)]
    answers = answer, new.argmax(axis=1), others.argmax(axis=1)
    return Rows(sample, place, *answers, label, sure[0], sure[1], *margins(old, new, early))


class Decisions:
    """The decisions on all samples. ``background`` is the class that stands for nothing found."""

    def __init__(self, parts: Sequence[Rows], background: int | None = None) -> None:
        self.rows = rows = Rows(*joined(parts))
        self.margins = Margins(rows.before, rows.after, rows.early).rescaled()
        self.found: Array = rows.old != (-1 if background is None else background)

    @cached_property
    def risks(self) -> Risks:
        return risks(self.margins, harder=self.found)

    @property
    def agreement(self) -> float:
        return 100 * float(np.mean(self.rows.old == self.rows.new)) if len(self.found) else 100.0

    def estimate(self, weights: Array | None = None, costs: Array | float = 1.0) -> Evidence:
        """The expected loss in points. ``costs`` is what each wrong decision counts."""
        losses, pessimistic, _ = (100 * costs * each for each in self.risks)
        return Evidence(self.rows.sample, losses, weights, pessimistic, estimated=True)

    def changed(self, guard: Scale, weights: Array, costs: Array | float = 1.0) -> Evidence:
        """The expected changes, whether for the worse or not."""
        return Evidence(self.rows.sample, 100 * costs * self.risks.changed, weights, guard=guard)

    def calibration(self, chosen: Array, guard: Scale = _CALIBRATION, part: str = "") -> Evidence:
        """How far the mean probability of the answers has moved, either way."""
        shift = 100 * (self.rows.old_confidence - self.rows.new_confidence)[chosen]
        losses = shift if shift.sum() >= 0 else -shift
        return Evidence(self.rows.sample[chosen], losses, guard=guard, part=part)

    def by_class(self, metric: Metric, classes: Array, rivals: Array) -> Iterator[Evidence]:
        """Guards for each class that is found, so that none is traded for the mean.

        Classes with too few decisions for a check of their own are checked together.
        """
        sample, counts = self.rows.sample, np.bincount(classes[self.found])
        if not (present := np.flatnonzero(counts)).size:
            return
        rare = counts < RARE * counts[present].mean()
        alone = counts >= np.where(rare, _OWN_CHECK, _COMMON_CHECK)
        sets = [(present[~alone[present] & (rare[present] == x)], x) for x in (True, False)]
        sets += [(np.array([index]), bool(rare[index])) for index in np.flatnonzero(alone)]
        for members, is_rare in sets:
            if not (chosen := self.found & np.isin(classes, members)).any():
                continue
            part = f"the {len(members)} {'rare' if is_rare else 'small'} classes"
            part = f"class {metric.class_name(int(members[0]))}" if len(members) == 1 else part
            expected, pessimistic, _ = risks(self.margins.take(chosen), mirror=False)
            own = Evidence(sample[chosen], 100 * expected, None, 100 * pessimistic, _CLASS, part)
            yield replace(own, bounded=is_rare, estimated=True)
            if is_rare:
                yield self.calibration(chosen, _RARE_CALIBRATION, part)
                drawn = ~chosen & np.isin(rivals, members)
                losses = 100 * self.risks.expected * drawn
                yield Evidence(sample, losses, chosen, None, _FALSE_ALARMS, part, bounded=False)


def with_counts(estimate: Evidence, counted: Evidence, trusted: bool) -> Evidence:
    """Joins the losses counted on labels with those estimated without.

    Trusted counts are the estimate. Alone they would give too wide a bound, so the bound weighs
    both by their precision. Other counts prevail only where they are worse beyond doubt.
    """
    assert estimate.pessimistic is not None and counted.weights is not None
    weights = estimate.each_weight()
    size = int(max(estimate.samples.max(initial=0), counted.samples.max(initial=0))) + 1

    def by_sample(evidence: Evidence, values: Array) -> Array:
        found = summed(evidence, values)
        return np.pad(found, (0, size - len(found)))

    losses, known = by_sample(counted, counted.losses), by_sample(counted, counted.weights)
    guessed, total = by_sample(estimate, estimate.pessimistic), by_sample(estimate, weights)
    count, guess = interval(losses, known), interval(guessed, total)
    error = max(count.standard_error, 100 / max(known.sum(), 1))
    scored = replace(estimate, before=counted.before, after=counted.after)
    surely = count.estimate - 2 * error
    expected = estimate.losses.sum() / max(total.sum(), 1)
    if not (trusted and known.sum() >= ENOUGH_LABELS) and surely <= expected:
        return scored
    doubt = math.hypot(guess.standard_error, _MODEL_ERROR * max(guess.estimate, surely)) ** 2
    weight = min(doubt / (doubt + error**2), _MOST_COUNTED)
    # The estimate's deviations from its mean are rescaled to the weights of the count.
    deviations = (guessed - guess.estimate * total) * known.sum() / max(total.sum(), 1)
    blend = weight * losses + (1 - weight) * (guess.estimate * known + deviations)
    samples = np.arange(size)
    return replace(
        scored, samples=samples, losses=losses, weights=known, pessimistic=blend, estimated=False
    )


def beats_chance(answers: Array, labels: Array) -> bool:
    """Whether the labels fit. On wrong ones both models score alike, whatever was lost."""
    size = int(max(answers.max(initial=0), labels.max(initial=0))) + 1
    given, wanted = (np.bincount(a, minlength=size) / max(len(a), 1) for a in (answers, labels))
    chance = float(given @ wanted)
    least = chance + ABOVE_CHANCE * (1 - chance)
    return len(labels) > 0 and float(np.mean(answers == labels)) > least


@dataclass(frozen=True)
class ClassScores(Metric):
    """Base of the metrics whose output holds logits or probabilities."""

    default_limit = 1.0

    axis: int | None = -1  #: The axis of the classes. None if each entry is a decision between two.
    probabilities: bool = False
    labelled: bool = False  #: Whether the labels of the data are this output's.
    certain: bool = True
    names: tuple[str, ...] = field(default=(), repr=False)
    per_sample: int = _MOST_DECISIONS  #: The decisions that are drawn from each sample.

    @property
    def teaches_labels(self) -> bool:
        """Whether training may take the labels as one class for each decision."""
        return self.labelled

    @property
    def is_certain(self) -> bool:
        return self.certain

    def for_probes(self) -> Metric | None:
        return LogitError(self.output, scores=self)

    def class_name(self, index: int) -> str:
        return self.names[index] if index < len(self.names) else str(index)

    def fitted(self, reference: Iterable[Pair]) -> Self:
        count = sum(row_count(pair.batch.feed) for pair in reference)
        return replace(self, per_sample=max(_MOST_DECISIONS // max(count, 1), _LEAST_PER_SAMPLE))

    def logits(self, scores: Array) -> Array:
        """The logits as ``(samples, places, classes)``."""
        scores = scores[..., None] if self.axis is None else np.moveaxis(scores, self.axis, -1)
        places = math.prod(scores.shape[1:-1])
        return as_logits(scores.reshape(len(scores), places, scores.shape[-1]), self.probabilities)

    def places(self, pair: Pair, old: Array, new: Array) -> tuple[Array, Array]:
        """The sample and the place of each decision that is judged, in their order."""
        real = np.broadcast_to(pair.real(old.shape)[..., 0], old.shape[:2])
        if old.shape[1] > self.per_sample:
            drawn = np.random.default_rng(pair.first).random(real.shape)
            real = real & (drawn < self.per_sample / old.shape[1])
        sample, place = np.nonzero(real)
        return sample, place

    def labels(self, pair: Pair, shape: tuple[int, ...]) -> Array:
        """The labels as ``(samples, places)``, for logits of this shape."""
        if not self.labelled or pair.batch.labels is None:
            return np.full(shape[:2], IGNORED)
        labels = pair.batch.labels
        if self.axis is not None and labels.ndim > 2 and labels.size == math.prod(shape):
            labels = np.moveaxis(labels, self.axis, -1)  # One-hot, in the output's own layout.
        return class_labels(labels, shape).reshape(shape[:2])

    def extract(self, pair: Pair) -> Any:
        return self.decisions(pair)

    def decisions(self, pair: Pair) -> Rows:
        old, new = map(self.logits, pair.arrays(self.output))
        at = self.places(pair, old, new)
        early = pair.actual[EARLY].ravel()[at[0]] if EARLY in pair.actual else False
        labels = self.labels(pair, old.shape)[at]
        return decide(old[at], new[at], pair.first + at[0], at[1], labels, early)

    def classes_in(self, pair: Pair) -> Array | None:
        logits = self.logits(pair.arrays(self.output)[0])
        sample, place = self.places(pair, logits, logits)
        present = np.zeros((len(logits), logits.shape[2]))
        present[sample, logits[sample, place].argmax(axis=1)] = 1
        found: Array = present.sum(axis=0)
        return found


@dataclass(frozen=True, kw_only=True)
class LogitError(Metric):
    """For probes: the relative error of the logits about their mean, in which rare classes count.

    A shift of all logits changes no answer. A rare class gets at least the share ``RARE`` of the
    weight that each class would have if all were of one size.
    """

    name = "logit error"
    unit = "% error"
    default_limit = 5.0
    power = 2.0

    scores: ClassScores

    def extract(self, pair: Pair) -> Any:
        old, new = map(self.scores.logits, pair.arrays(self.output))
        at = self.scores.places(pair, old, new)
        old, new = np.nan_to_num(old[at].astype(float)), np.nan_to_num(new[at].astype(float))
        open_ = old > old.max(axis=1, keepdims=True, initial=-np.inf) - 1e3  # Others are masked.
        old, error = (a - a.mean(axis=1, where=open_, keepdims=True) for a in (old, new - old))
        sizes = (np.square(a).sum(axis=1, where=open_) for a in (error, old))
        return pair.first + at[0], old.argmax(axis=1), *sizes

    def evidence(self, parts: Sequence[Any]) -> Iterator[Evidence]:
        samples, answers, errors, sizes = joined(parts)
        counts = np.bincount(answers)
        usual = len(answers) / max(int(np.count_nonzero(counts)), 1)
        weights = np.maximum(RARE * usual / counts[answers], 1)
        yield Evidence(samples, 1e4 * weights * errors, weights * sizes)
