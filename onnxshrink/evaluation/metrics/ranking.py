"""``ranking``: one score for each sample, judged by the order that it puts them in."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np
from scipy import special

from onnxshrink.data.labels import as_logits, is_unit_range
from onnxshrink.evaluation.endings import SIGMOID
from onnxshrink.evaluation.evidence import Change, Evidence, Scale
from onnxshrink.evaluation.metrics.base import AS_ASKED, Metric, joined
from onnxshrink.evaluation.observation import Observation, Output
from onnxshrink.evaluation.pairs import Pair
from onnxshrink.utils.arrays import Array

_AREA = Scale("order", "points of AUC", 1.0)
_VALUES = Scale("values", "% error", 12.0, 2.0)  # Users set thresholds on the scores too.
_CROSS_ENCODER = ("sbert_ce_default_activation_function", "sentence_transformers")
_NEIGHBOURS = 64  # Each score is compared with this many others, evenly spread over the order.
_PREDICTIVE = 0.65  # The AUC from which labels are taken to be this output's.


@dataclass(frozen=True)
class Ranking(Metric):
    """The drop is 100 x (1 - Spearman's correlation) with the original's scores."""

    name = "ranking"
    unit = "points of rank correlation"
    default_limit = 1.0

    probabilities: bool = False

    @classmethod
    def recognize(cls, output: Output, seen: Observation, asked: bool) -> Self | None:
        if not output.is_float or output.shape[1:] not in ((), (1,)) or not output.flat.size:
            return None
        probabilities, reason = is_unit_range(output.flat), AS_ASKED
        if not asked:
            labels = [batch.labels for batch in seen.batches if batch.labels is not None]
            truth = np.concatenate([each.ravel() for each in labels]) if labels else np.zeros(0)
            if any(key in seen.config for key in _CROSS_ENCODER):
                reason = "config.json is a cross-encoder's"
            elif len(truth) == len(output.flat) and _area(output.flat, truth) > _PREDICTIVE:
                reason = "its order predicts the labels"
            elif output.ending.kind == SIGMOID and np.median(np.abs(output.flat - 0.5)) > 0.3:
                reason = "it comes from a Sigmoid, and is mostly near 0 or 1"
            else:
                return None
        return cls(output.name, reason, probabilities)

    def classes_in(self, pair: Pair) -> Array | None:
        chances = special.expit(self.extract(pair)[1])
        return np.array([(1 - chances).sum(), chances.sum()]) if self.probabilities else None

    def extract(self, pair: Pair) -> Any:
        old, new = (
            as_logits(a.reshape(-1, 1), self.probabilities) for a in pair.arrays(self.output)
        )
        labels = pair.batch.labels
        fits = labels is not None and labels.size == len(old)
        truth = labels.ravel() if labels is not None and fits else np.full(len(old), np.nan)
        scores = (np.nan_to_num(each[:, 1]).astype(np.float64) for each in (old, new))
        return pair.first + np.arange(len(old)), *scores, truth

    def evidence(self, parts: Sequence[Any]) -> Iterator[Evidence]:
        samples, old, new, labels = joined(parts)
        # Each new score is placed among the old ones, by interpolation, so that the loss is smooth.
        shift = np.median(new - old)
        known = np.unique(old)
        ranks = np.searchsorted(np.sort(old), known) / len(old)
        moved = np.interp(new - shift, known, ranks) - np.interp(old, known, ranks)
        before, after = (100 * _area(each, labels) or None for each in (old, new))
        changes = [
            Change(int(samples[row]), abs(moved[row]), f"{old[row]:.3g}", f"{new[row]:.3g}")
            for row in np.argsort(-np.abs(moved))[:_NEIGHBOURS]
            if moved[row]
        ]
        yield Evidence(samples, 600 * np.square(moved), before=before, after=after, changes=changes)
        yield area_lost(samples, old, new)
        spread = max(float(old.var()), 1e-12 * float(np.square(old).mean()), 1e-24)
        spread = spread if len(old) > 1 else max(float(old @ old), 1.0)
        yield Evidence(samples, 1e4 * np.square(new - old) / spread, guard=_VALUES)


def _area(scores: Array, labels: Array) -> float:
    """The area under the ROC curve, or 0 unless the labels are ones and zeros, and have both."""
    if labels.dtype.kind not in "iubf" or set(np.unique(labels).tolist()) != {0, 1}:
        return 0.0
    negatives = np.sort(scores[labels == 0])
    positives = scores[labels == 1]
    below = negatives.searchsorted(positives), negatives.searchsorted(positives, "right")
    return float(np.mean(below) / len(negatives))


def area_lost(samples: Array, old: Array, new: Array) -> Evidence:
    """The AUC that new logits lose if the old ones are right.

    Two samples that swap places lose the difference of their probabilities.
    """
    chances = special.expit(old)
    others = np.argsort(old)[np.linspace(0, len(old) - 1, min(len(old), _NEIGHBOURS), dtype=int)]
    swapped = (old[:, None] - old[others]) * (new[:, None] - new[others]) < 0
    lost = (swapped * np.abs(chances[:, None] - chances[others])).mean(axis=1)
    pairs = 2 * max(float(chances.mean() * (1 - chances.mean())), 1e-12) if len(old) else 1.0
    evidence = Evidence(samples, 100 * lost / pairs, guard=_AREA, estimated=True)
    return replace(evidence, bounded=False)
