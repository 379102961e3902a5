"""``changes``: the per cent of entries that differ, for an output that is no float."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, Self

import numpy as np

from onnxshrink.evaluation.evidence import Change, Evidence
from onnxshrink.evaluation.metrics.base import Metric, joined
from onnxshrink.evaluation.observation import Observation, Output
from onnxshrink.evaluation.pairs import Pair

#: Where the scores behind the output are judged, the count only checks that it follows them.
_BESIDE_SCORES = 10.0
_SHOWN = 8  # Entries of a sample's answer.


@dataclass(frozen=True)
class Changes(Metric):
    name = "changes"
    unit = "% changed entries"
    default_limit = 1.0

    beside_scores: bool = False

    @classmethod
    def recognize(cls, output: Output, seen: Observation, asked: bool) -> Self | None:
        if asked:
            return cls(output.name)
        return None if output.is_float else cls(output.name, "it holds no floats")

    def extract(self, pair: Pair) -> Any:
        old, new = pair.arrays(self.output)
        real = np.broadcast_to(pair.real((*old.shape, 1))[..., 0], old.shape).reshape(len(old), -1)
        old, new = old.reshape(real.shape), new.reshape(real.shape)
        changed = (old != new) & real
        changes = [
            Change(pair.first + row, changed[row].mean(), *(_listed(a[row]) for a in (old, new)))
            for row in np.flatnonzero(changed.any(axis=1)).tolist()
        ]
        return (pair.first + np.arange(len(old)), changed.sum(axis=1), real.sum(axis=1)), changes

    def evidence(self, parts: Sequence[Any]) -> Iterator[Evidence]:
        samples, changed, counts = joined([counted for counted, _ in parts])
        guard = self.scale._replace(name="changed answers", limit=_BESIDE_SCORES)
        yield Evidence(
            samples,
            100.0 * changed,
            counts,
            guard=guard if self.beside_scores else None,
            bounded=not self.beside_scores,
            changes=[change for _, changes in parts for change in changes],
        )


def _listed(entries: Any) -> str:
    return " ".join(map(str, entries[:_SHOWN])) + (" ..." if len(entries) > _SHOWN else "")
