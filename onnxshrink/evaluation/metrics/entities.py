"""``entities``: points of F1 lost, for token tags of which most say that nothing is there."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np

from onnxshrink.data.labels import IGNORED
from onnxshrink.evaluation.evidence import Evidence, Scale
from onnxshrink.evaluation.metrics.class_evidence import over_classes, rows_of
from onnxshrink.evaluation.metrics.decisions import ClassScores, Decisions, with_counts
from onnxshrink.evaluation.metrics.sets import Item, compare_sets, f1_lost
from onnxshrink.evaluation.observation import Observation, Output
from onnxshrink.utils.arrays import Array

_OUTSIDE_SHARE = 0.5  # Without names, a tag that this share of the tokens has is the outside one.
_CHANGED = Scale("changed entities", "% of the entities", 3.0)


@dataclass(frozen=True)
class Entities(ClassScores):
    """Names such as ``B-PER`` mark the entities. Without names, each run of other tags is one."""

    name = "entities"
    unit = "points of F1"

    outside: int = 0

    @classmethod
    def recognize(cls, output: Output, seen: Observation, asked: bool) -> Self | None:
        if len(output.shape) != 3 or not (asked or seen.runs_over_tokens(output)):
            return None
        if (metric := over_classes(cls, output, seen, asked, "ForTokenClassification")) is None:
            return None
        if "O" in metric.names:
            return replace(metric, outside=metric.names.index("O"))
        counts = np.bincount(rows_of(metric, seen).argmax(axis=1), minlength=1)
        dominant = counts.max() > _OUTSIDE_SHARE * counts.sum()
        return replace(metric, outside=int(counts.argmax())) if dominant or asked else None

    def evidence(self, parts: Sequence[Any]) -> Iterator[Evidence]:
        decisions = Decisions(parts, self.outside)
        rows = decisions.rows
        # One wrong tag spoils a whole entity, so tags count against the number of entities.
        starts = self._starts(rows.sample, rows.old)
        evidence = decisions.estimate(starts)
        if (known := rows.label != IGNORED).any():
            tags = rows.label, rows.old, rows.new
            sets = (self._found(rows.sample[known], rows.place[known], x[known]) for x in tags)
            evidence = with_counts(evidence, f1_lost(*sets), True)
        before, after = (self._found(rows.sample, rows.place, x) for x in (rows.old, rows.new))
        agreement, changes = compare_sets(before, after)
        yield replace(evidence, agreement=agreement, changes=changes)
        # The F1 has a bound. One on the changes too would refuse plain int8 on a few hundred texts.
        yield replace(decisions.changed(_CHANGED, starts), bounded=False)
        yield decisions.calibration(decisions.found)
        yield from decisions.by_class(self, rows.old, rows.rival)

    def _starts(self, sample: Array, tags: Array) -> Array:
        """True at the first token of each entity."""
        names = [self.class_name(tag) for tag in range(int(tags.max(initial=0)) + 1)]
        opens, closes = (
            np.array([bool(re.match(p, x)) for x in names]) for p in ("[BSU]-", "[ELSU]-")
        )
        kinds = np.unique(
            [_kind(name) if self.names else "" for name in names], return_inverse=True
        )[1]
        previous = np.roll(tags, 1)
        apart = (np.diff(sample, prepend=-1) != 0) | (previous == self.outside) | closes[previous]
        starts: Array = (tags != self.outside) & (
            apart | opens[tags] | (kinds[tags] != kinds[previous])
        )
        return starts

    def _found(self, sample: Array, place: Array, tags: Array) -> set[Item]:
        inside = np.flatnonzero(tags != self.outside)
        runs = np.split(inside, np.flatnonzero(self._starts(sample, tags)[inside])[1:])
        found = set()
        for run in filter(len, runs):
            kinds = "/".join(dict.fromkeys(_kind(self.class_name(tag)) for tag in tags[run]))
            found.add((int(sample[run[0]]), f"{kinds} at {place[run[0]]}-{place[run[-1]]}"))
        return found


def _kind(tag: str) -> str:
    return re.sub(r"^[BIELSU]-", "", tag)
