"""``spans``: points of exact match lost, for answers that are a start and an end in the input."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np

from onnxshrink.data.labels import IGNORED, sums_to_one
from onnxshrink.evaluation.evidence import Change, Evidence
from onnxshrink.evaluation.margins import RIVALS
from onnxshrink.evaluation.metrics.base import AS_ASKED, Metric
from onnxshrink.evaluation.metrics.decisions import (
    ClassScores,
    Decisions,
    decide,
    with_counts,
)
from onnxshrink.evaluation.observation import Observation, Output
from onnxshrink.evaluation.pairs import Pair
from onnxshrink.utils.arrays import Array

_MASKED = -1e9


@dataclass(frozen=True)
class Spans(ClassScores):
    """Labels are ``[samples, 2]``: the first and the last token of each answer."""

    name = "spans"
    unit = "points of exact match"

    end: str = ""

    @classmethod
    def recognize(cls, output: Output, seen: Observation, asked: bool) -> Self | None:
        per_token = [
            each
            for each in seen.outputs.values()
            if each.is_float and len(each.shape) == 2 and seen.runs_over_tokens(each)
        ]
        if len(per_token) != 2 or output is not per_token[0]:
            return None
        start, end = sorted(per_token, key=lambda each: not each.is_named("start"))
        if asked:
            reason = AS_ASKED
        elif seen.states("ForQuestionAnswering"):
            reason = "config.json says so"
        elif start.is_named("start") and end.is_named("end"):
            reason = "two outputs score each token as a start and as an end"
        else:
            return None
        labels, probabilities = seen.batches[0].labels, sums_to_one(start.values[0])
        labelled = labels is not None and labels.shape[1:] == (2,) and labels.dtype.kind in "iu"
        return cls(start.name, reason, -1, probabilities, labelled, end=end.name)

    @property
    def outputs(self) -> tuple[str, ...]:
        return self.output, self.end

    def for_probes(self) -> Metric | None:
        return None

    def classes_in(self, pair: Pair) -> Array | None:
        return None

    def extract(self, pair: Pair) -> Any:
        sides = []
        for both in zip(*map(pair.arrays, self.outputs), strict=True):
            logits = np.concatenate(list(map(self.logits, both)), axis=1)
            real = pair.real((*both[0].shape, 1))[:, None, :, 0]
            logits = np.where(real, logits, _MASKED).reshape(-1, logits.shape[2])
            short = max(RIVALS + 1 - logits.shape[1], 0)
            sides.append(np.pad(logits, ((0, 0), (0, short)), constant_values=_MASKED))
        sample, place = np.divmod(np.arange(len(sides[0])), 2)
        given = pair.batch.labels if self.labelled else None
        labels = np.full(len(sample), IGNORED) if given is None else given.ravel()
        return decide(sides[0], sides[1], pair.first + sample, place, labels)

    @property
    def teaches_labels(self) -> bool:
        return False

    def evidence(self, parts: Sequence[Any]) -> Iterator[Evidence]:
        decisions = Decisions(parts)
        rows = decisions.rows
        samples = rows.sample[::2]
        old, new, labels = (each.reshape(-1, 2) for each in (rows.old, rows.new, rows.label))
        evidence = decisions.estimate(rows.place == 0)
        if (known := (labels >= 0).all(axis=1)).any():
            before, after = (100.0 * (each == labels).all(axis=1)[known] for each in (old, new))
            counted = Evidence(samples[known], before - after, np.ones(len(before)))
            counted = replace(counted, before=float(before.mean()), after=float(after.mean()))
            evidence = with_counts(evidence, counted, before.mean() > 20)
        changed = (old != new).any(axis=1)
        changes = [
            Change(
                int(sample), np.abs(a - b).sum(), f"tokens {a[0]}-{a[1]}", f"tokens {b[0]}-{b[1]}"
            )
            for sample, a, b in zip(samples[changed], old[changed], new[changed], strict=True)
        ]
        yield replace(evidence, agreement=100 * (1 - float(changed.mean())), changes=changes)
        yield decisions.calibration(decisions.found)
