"""``top1``: points of accuracy lost; counted where there are enough labels, else estimated."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np
from scipy import special

from onnxshrink.data.labels import IGNORED
from onnxshrink.evaluation.evidence import Change, Evidence
from onnxshrink.evaluation.metrics.class_evidence import of_two_classes, over_classes
from onnxshrink.evaluation.metrics.decisions import (
    ClassScores,
    Decisions,
    Rows,
    beats_chance,
    with_counts,
)
from onnxshrink.evaluation.metrics.ranking import area_lost
from onnxshrink.evaluation.observation import Observation, Output
from onnxshrink.evaluation.pairs import Pair
from onnxshrink.utils.arrays import Array

_RARE = 0.05
_HEADS = r"For\w*Classification|ForMultipleChoice"


@dataclass(frozen=True)
class Top1(ClassScores):
    name = "top1"
    unit = "points of accuracy"

    @classmethod
    def recognize(cls, output: Output, seen: Observation, asked: bool) -> Self | None:
        if output.shape[1:] in ((), (1,)):
            metric = of_two_classes(cls, output, seen, asked)
            if metric is None or asked:
                return metric
            # Where one answer is rare, users go by the order of the scores as well.
            share = np.mean(output.flat > (0.5 if metric.probabilities else 0))
            return metric if _RARE < share < 1 - _RARE else replace(metric, certain=False)
        return over_classes(cls, output, seen, asked, _HEADS)

    def classes_in(self, pair: Pair) -> Array | None:
        """One of two classes may never be the answer and yet be well shown, as clicks are."""
        logits, counts = self.logits(pair.arrays(self.output)[0]), super().classes_in(pair)
        if logits.shape[1:] != (1, 2) or counts is None:
            return counts
        expected = special.softmax(np.nan_to_num(logits[:, 0]), axis=1).sum(axis=0)
        return np.where(counts > expected, counts, expected)

    def evidence(self, parts: Sequence[Any]) -> Iterator[Evidence]:
        decisions = Decisions(parts)
        rows, evidence = decisions.rows, decisions.estimate()
        if (known := rows.label != IGNORED).any():
            old, new, labels = rows.old[known], rows.new[known], rows.label[known]
            before, after = 100.0 * (old == labels), 100.0 * (new == labels)
            counted = Evidence(rows.sample[known], before - after, np.ones(len(labels)))
            counted = replace(counted, before=float(before.mean()), after=float(after.mean()))
            trusted = beats_chance(old, labels) or beats_chance(new, labels)
            evidence = with_counts(evidence, counted, trusted)
        yield replace(evidence, agreement=decisions.agreement, changes=self._changes(rows))
        yield decisions.calibration(decisions.found)
        yield from decisions.by_class(self, rows.old, rows.rival)
        if rows.before.shape[1] == 1 and not rows.place.any():
            sign = 2 * rows.old - 1
            yield area_lost(rows.sample, sign * rows.before[:, 0], sign * rows.after[:, 0])

    def _changes(self, rows: Rows) -> list[Change]:
        """For each sample, its changed answer of which both models are surest."""
        changes = {}
        sizes = rows.old_confidence + rows.new_confidence
        for row in sorted(np.flatnonzero(rows.old != rows.new), key=sizes.__getitem__):
            before = f"{self.class_name(rows.old[row])} ({rows.old_confidence[row]:.0%})"
            after = f"{self.class_name(rows.new[row])} ({rows.new_confidence[row]:.0%})"
            sample = int(rows.sample[row])
            changes[sample] = Change(sample, float(sizes[row]), before, after)
        return list(changes.values())
