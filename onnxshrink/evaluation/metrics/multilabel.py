"""``multilabel``: points of F1 lost, where each column is a label of its own."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np
from scipy import special

from onnxshrink.data.labels import IGNORED
from onnxshrink.evaluation.evidence import Evidence, Scale
from onnxshrink.evaluation.metrics.class_evidence import of_two_classes
from onnxshrink.evaluation.metrics.decisions import ClassScores, Decisions, with_counts
from onnxshrink.evaluation.metrics.sets import Item, compare_sets, f1_lost
from onnxshrink.evaluation.observation import Observation, Output
from onnxshrink.evaluation.pairs import Pair
from onnxshrink.utils.arrays import Array

_LIKELIEST = 64  # Of a sample's labels, those that either model scores highest are judged.
_NEGATIVE, _SEVERAL = 0.15, 0.03  # In standard deviations, and as a share of the samples.
_CHANGED = Scale("changed labels", "% of the labels given", 5.0)
_PROBABILITIES = Scale("calibration", "% error of the probabilities", 15.0, 2.0)


@dataclass(frozen=True)
class MultiLabel(ClassScores):
    name = "multilabel"
    unit = "points of F1"

    @classmethod
    def recognize(cls, output: Output, seen: Observation, asked: bool) -> Self | None:
        if len(output.shape) != 2 or output.shape[1] < 2 or not output.is_fixed(1):
            return None
        metric = of_two_classes(cls, output, seen, asked)
        if metric is None or asked:
            return metric
        labels = [batch.labels for batch in seen.batches if batch.labels is not None]
        if metric.labelled and all((each.sum(axis=1) == 1).all() for each in labels):
            return None  # They are one-hot.
        given = np.mean(output.flat > (0.5 if metric.probabilities else 0)) * output.shape[1]
        return metric if given < _LIKELIEST / 2 else None

    @classmethod
    def suspected(cls, output: Output, seen: Observation) -> Self | None:
        """For logits that look as if trained one by one: mostly one is positive, at times several.

        To those that are trained through a Softmax 0 means nothing, and their mean is near it.
        """
        stated = seen.labelled or seen.states(r"For\w+") or output.ending.kind
        if stated or len(output.shape) != 2 or output.shape[1] < 3:
            return None
        rows = np.nan_to_num(np.concatenate(output.values))
        negative = np.median(rows.mean(axis=1)) < -_NEGATIVE * rows.std()
        if not (negative and _SEVERAL < np.mean((rows > 0).sum(axis=1) > 1) < 0.5):
            return None
        metric = cls.recognize(output, seen, True)
        return metric and replace(metric, reason="it may be several labels")

    def places(self, pair: Pair, old: Array, new: Array) -> tuple[Array, Array]:
        likeliest = np.argsort(-np.maximum(old, new)[..., 1], axis=1)[:, :_LIKELIEST]
        return np.repeat(np.arange(len(old)), likeliest.shape[1]), np.sort(likeliest).ravel()

    def classes_in(self, pair: Pair) -> Array | None:
        logits = np.nan_to_num(self.logits(pair.arrays(self.output)[0])[..., 1])
        found: Array = np.maximum((logits > 0).sum(axis=0), special.expit(logits).sum(axis=0))
        return found

    def evidence(self, parts: Sequence[Any]) -> Iterator[Evidence]:
        decisions = Decisions(parts, background=0)
        rows = decisions.rows
        old = np.where(rows.old, rows.old_confidence, 1 - rows.old_confidence)
        new = np.where(rows.new, rows.new_confidence, 1 - rows.new_confidence)

        def items(answers: Array) -> set[Item]:
            given = zip(rows.sample[answers == 1], rows.place[answers == 1], strict=True)
            return {(int(sample), self.class_name(place)) for sample, place in given}

        # A wrong label is one of two errors that F1 counts against each label that is there.
        evidence = decisions.estimate(old, costs=0.5)
        before, after = items(rows.old), items(rows.new)
        if (rows.label != IGNORED).any():
            evidence = with_counts(evidence, f1_lost(items(rows.label), before, after), True)
        agreement, changes = compare_sets(before, after)
        yield replace(evidence, agreement=agreement, changes=changes)
        yield decisions.changed(_CHANGED, old, costs=0.5)
        spread = np.square(old - old.mean())
        yield Evidence(rows.sample, 1e4 * np.square(new - old), spread, guard=_PROBABILITIES)
        yield from decisions.by_class(self, rows.place, np.where(rows.old, -1, rows.place))
