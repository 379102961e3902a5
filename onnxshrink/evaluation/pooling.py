"""Taking a cascade's bound over its cross-validated answers too.

An early answer rarely differs, and then costs much. A few hundred held-out samples can therefore
vouch for hardly any, while the calibration samples are several times as many.
"""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from onnxshrink.data.labels import as_logits
from onnxshrink.evaluation.bounds import interval
from onnxshrink.evaluation.evidence import Evidence, Score, summed
from onnxshrink.evaluation.metrics.base import Metric
from onnxshrink.evaluation.metrics.decisions import ClassScores, decide
from onnxshrink.layers.exits import CrossValidated
from onnxshrink.utils.arrays import Array


def pooled(score: Score, metrics: Sequence[Metric], more: CrossValidated, risk: float) -> Score:
    """The score with the bound over both kinds of samples. Its estimate stays the held-out one."""
    metric = next(x for x in metrics if (x.output, x.title) == (score.output, score.metric))
    if score.evidence is None or score.is_guard or not isinstance(metric, ClassScores):
        return score
    evidence = _evidence(metric, more)
    if evidence.estimated and not score.evidence.estimated:  # Estimates must not dilute counts.
        return score
    own, other = _by_sample(score.evidence), _by_sample(evidence)
    # The cross-validated answers are held against the compressed model, whose own loss is added.
    losses = np.concatenate([own[0], other[0] + more.spent * score.scale.limit * other[1]])
    found = interval(losses, np.concatenate([own[1], other[1]]), risk)
    return replace(score, bound=max(found.bound, score.drop), floor=max(found.estimate, score.drop))


def _by_sample(evidence: Evidence) -> tuple[Array, Array]:
    losses = evidence.losses if evidence.pessimistic is None else evidence.pessimistic
    return summed(evidence, losses), summed(evidence, evidence.each_weight())


def _evidence(metric: ClassScores, more: CrossValidated) -> Evidence:
    old, new, samples, early, labels = more[:5]
    if not more.exclusive:
        samples, early, labels = (x.repeat(old.shape[1]) for x in (samples, early, labels))
        old, new = (as_logits(each.reshape(-1, 1), probabilities=False) for each in (old, new))
    places = np.arange(len(samples)) - np.searchsorted(samples, samples)
    rows = decide(old, new, samples, places, labels, early)
    return next(iter(metric.evidence([rows])))
