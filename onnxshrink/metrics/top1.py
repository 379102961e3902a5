"""``top1``: points of accuracy lost; counted where there are enough labels, else estimated."""

from __future__ import annotations

import math
from collections.abc import Iterable
from dataclasses import dataclass, replace

import numpy as np

from onnxshrink.arrays import Array
from onnxshrink.data.padding import draw_positions
from onnxshrink.metrics.base import BROKEN, Metric, Pair, Score, standard_error
from onnxshrink.metrics.classes import IGNORED, as_logits, class_labels
from onnxshrink.metrics.estimate import MODEL_ERROR, estimate_loss, margins

#: With fewer labels, a single sample moves the count by more than half a point.
ENOUGH_LABELS = 200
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
            old, new = as_logits(expected[self.output], actual[self.output])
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
        score = Score(loss, error, estimated=True, agreement=agreement)
        known = labels != IGNORED
        if not known.any():
            return score
        return _with_labels(score, first[known] == labels[known], second[known] == labels[known])


def _with_labels(estimate: Score, was_right: Array, is_right: Array) -> Score:
    changes = 100 * (was_right.astype(float) - is_right)
    counted = float(changes.mean())
    error = max(standard_error(changes), 100 / len(changes))
    before, after = 100 * float(was_right.mean()), 100 * float(is_right.mean())
    score = replace(estimate, before=before, after=after)
    if len(changes) < ENOUGH_LABELS and counted - 2 * error <= estimate.drop:
        return score
    # To steer by the count alone would chase its noise: weigh both by their precision.
    doubt = math.hypot(estimate.uncertainty, MODEL_ERROR * max(estimate.drop, counted - 2 * error))
    weight = doubt**2 / (doubt**2 + error**2)
    guide = weight * counted + (1 - weight) * estimate.cautious
    return replace(score, drop=counted, uncertainty=error, estimated=False, guide=guide)
