"""``perplexity``: its increase in per cent, for predicting each next token."""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import numpy as np
from scipy import special

from onnxshrink.arrays import Array
from onnxshrink.data.samples import Batch
from onnxshrink.errors import DataError
from onnxshrink.metrics.base import (
    BROKEN,
    Metric,
    Pair,
    Score,
    guided,
    jackknife,
    jackknifed_samples,
)
from onnxshrink.metrics.classes import IGNORED, as_logits, class_labels


@dataclass
class Perplexity(Metric):
    output: str
    name = "perplexity"
    unit = "% more perplexity"
    default_limit = 3.0

    def judge(self, pairs: Iterable[Pair]) -> Score:
        rows, sizes = [], []
        for batch, expected, actual in pairs:
            both = as_logits(expected[self.output], actual[self.output])
            targets = _next_tokens(batch, both[0].shape)
            counted = targets != IGNORED
            losses = [_loss(logits[:, :-1][counted], targets[counted]) for logits in both]
            rows.append((*losses, counted.sum()))
            sizes.append(len(targets))
        sums = np.array(rows)
        if not sums[:, 2].any():
            raise DataError("Perplexity needs samples of at least two tokens. Give longer ones.")
        if not np.isfinite(sums).all():
            return BROKEN

        def increase(batches: Sequence[int]) -> float:
            old, new, count = sums[list(batches)].sum(axis=0)
            return 100 * math.expm1(min((new - old) / max(count, 1), 100))

        before, after = np.exp(
            (sums[:, :2].sum(axis=0) / sums[:, 2].sum()).clip(None, 100)
        ).tolist()
        drop = increase(range(len(sums)))
        score = Score(drop, jackknife(len(sums), increase), before=before, after=after)
        return guided(score, jackknifed_samples(sizes))


def _next_tokens(batch: Batch, shape: tuple[int, ...]) -> Array:
    tokens = batch.labels if batch.labels is not None else batch.feed.get("input_ids")
    if tokens is None:
        fitting = (a for a in batch.feed.values() if a.dtype.kind == "i" and a.shape == shape[:2])
        tokens = next(fitting, None)
    if tokens is None or len(shape) != 3:
        raise DataError(
            "Perplexity needs [batch, tokens, vocabulary] logits, and the tokens as an input or "
            "as labels. Use another metric for this model."
        )
    targets = class_labels(tokens, shape).reshape(shape[:2])[:, 1:]
    if (mask := batch.mask) is not None and mask.shape[1] >= shape[1]:
        mask = mask[:, -shape[1] :]  # A mask also covers cached tokens.
        targets = np.where(mask[:, 1:] & mask[:, :-1], targets, IGNORED)
    return targets


def _loss(logits: Array, targets: Array) -> float:
    chosen = logits[np.arange(len(targets)), targets]
    return float((special.logsumexp(logits, axis=1) - chosen).sum(dtype=np.float64))
