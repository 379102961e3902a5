"""``top1``: points of accuracy lost; counted where there are enough labels, else estimated."""

from __future__ import annotations

import math
from collections.abc import Iterable
from dataclasses import dataclass, replace

import numpy as np

from onnxshrink.arrays import Array
from onnxshrink.data.padding import draw_positions
from onnxshrink.metrics.base import BROKEN, Metric, Pair, Score, as_array, standard_error
from onnxshrink.metrics.classes import IGNORED, as_logits, class_labels
from onnxshrink.metrics.estimate import MODEL_ERROR, doubt, estimate_loss, margins

#: With fewer labels, a single sample moves the count by more than half a point.
ENOUGH_LABELS = 200
#: Labels are trusted if the original gets this far from chance towards all right.
ABOVE_CHANCE = 0.2
_ROWS_PER_BATCH = 4096


@dataclass
class Top1(Metric):
    output: str
    name = "top1"
    unit = "points of accuracy"
    default_limit = 1.0

    def judge(self, pairs: Iterable[Pair]) -> Score:
        rng = np.random.default_rng(0)
        parts: list[tuple[Array, ...]] = []
        for batch, expected, actual in pairs:
            old, new = as_logits(as_array(expected[self.output]), as_array(actual[self.output]))
            if old.shape != new.shape or (np.isfinite(old) != np.isfinite(new)).any():
                return BROKEN
            rows, _ = draw_positions(old.shape, -1, batch.mask, _ROWS_PER_BATCH, rng)
            labels = np.full(len(rows), IGNORED)
            if batch.labels is not None:
                labels = class_labels(batch.labels, old.shape)[rows]
            old, new = (np.nan_to_num(a.reshape(-1, a.shape[-1])[rows]) for a in (old, new))
            parts.append((old.argmax(axis=1), new.argmax(axis=1), labels, *margins(old, new)))
        first, second, labels, before, after = map(np.concatenate, zip(*parts, strict=True))
        if not len(first):
            return Score(0.0, 0.0, estimated=True)
        loss, error = estimate_loss(before, after)
        agreement = 100 * float(np.mean(first == second))
        score = Score(loss, error, estimated=True, agreement=agreement, doubt=doubt(before, after))
        known = labels != IGNORED
        if not known.any():
            return score
        return _with_labels(score, first[known], second[known], labels[known])


def _near_chance(answers: Array, labels: Array) -> bool:
    """On wrong labels both models score alike, however much the result has lost."""
    size = int(max(answers.max(), labels.max())) + 1
    given, wanted = (np.bincount(a, minlength=size) / len(a) for a in (answers, labels))
    chance = float(given @ wanted)
    return bool(np.mean(answers == labels) < chance + ABOVE_CHANCE * (1 - chance))


def _with_labels(estimate: Score, first: Array, second: Array, labels: Array) -> Score:
    was_right, is_right = first == labels, second == labels
    changes = 100 * (was_right.astype(float) - is_right)
    counted = float(changes.mean())
    error = max(standard_error(changes), 100 / len(changes))
    before, after = 100 * float(was_right.mean()), 100 * float(is_right.mean())
    score = replace(estimate, before=before, after=after)
    wrong = _near_chance(first, labels) and _near_chance(second, labels)
    doubtful = wrong or len(changes) < ENOUGH_LABELS
    if doubtful and counted - 2 * error <= estimate.drop:
        return score
    # To steer by the count alone would chase its noise: weigh both by their precision.
    spread = math.hypot(estimate.uncertainty, MODEL_ERROR * max(estimate.drop, counted - 2 * error))
    weight = spread**2 / (spread**2 + error**2)
    guide = weight * counted + (1 - weight) * estimate.cautious
    return replace(
        score,
        drop=counted,
        uncertainty=error,
        estimated=False,
        guide=guide,
        doubt=(1 - weight) * score.doubt,
    )
