"""``ctc``: points of character error rate gained, for text read from frames with a blank."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np

from onnxshrink.evaluation.evidence import Change, Evidence, Scale
from onnxshrink.evaluation.metrics.class_evidence import over_classes, rows_of
from onnxshrink.evaluation.metrics.decisions import ClassScores, Decisions, with_counts
from onnxshrink.evaluation.observation import Observation, Output
from onnxshrink.evaluation.pairs import Pair
from onnxshrink.utils.arrays import Array

_BLANK_SHARE = 0.25  # The least share of the frames that a blank takes.
_LONGEST_SPIKE = 2.5  # The mean frames of a symbol. Tags of frames last longer.
_EDITS = Scale("changed text", "% of the characters", 2.0)


@dataclass(frozen=True)
class Ctc(ClassScores):
    """Labels are ``[samples, length]``: the symbols, padded with negative numbers or the blank."""

    name = "ctc"
    unit = "points of character error rate"
    default_limit = 0.5  # One wrong character in a word spoils the word.

    blank: int = 0

    @classmethod
    def recognize(cls, output: Output, seen: Observation, asked: bool) -> Self | None:
        if len(output.shape) != 3 or (seen.runs_over_tokens(output) and not asked):
            return None
        if (metric := over_classes(cls, output, seen, asked, "ForCTC")) is None:
            return None
        answers = rows_of(metric, seen).argmax(axis=1)
        blank = int(np.bincount(answers, minlength=1).argmax())
        metric, frames = replace(metric, blank=blank), np.count_nonzero(answers != blank)
        spiky = frames <= _LONGEST_SPIKE * len(metric.decoded(answers))
        at_an_end = blank in (0, output.shape[metric.axis or -1] - 1)
        usual = spiky and at_an_end and 0 < frames <= (1 - _BLANK_SHARE) * len(answers)
        return metric if asked or usual or seen.states("ForCTC") else None

    def decoded(self, answers: Array) -> Array:
        """Decode greedily: repeats are merged, and blanks dropped."""
        found: Array = answers[(np.diff(answers, prepend=-1) != 0) & (answers != self.blank)]
        return found

    def classes_in(self, pair: Pair) -> Array | None:
        return None  # An alphabet has symbols that no text holds.

    def fitted(self, reference: Any) -> Self:
        return self  # Text needs every frame, so none are left out.

    def extract(self, pair: Pair) -> Any:
        rows, labels = self.decisions(pair), pair.batch.labels
        given = labels is not None and labels.ndim == 2 and labels.dtype.kind in "iu"
        texts = labels if labels is not None and given and not self.labelled else ()
        return rows, {pair.first + n: x[(x >= 0) & (x != self.blank)] for n, x in enumerate(texts)}

    def evidence(self, parts: Sequence[Any]) -> Iterator[Evidence]:
        decisions = Decisions([rows for rows, _ in parts], self.blank)
        rows, truths = decisions.rows, {n: x for _, texts in parts for n, x in texts.items()}
        samples, starts = np.unique(rows.sample, return_index=True)
        old, new = (list(map(self.decoded, np.split(x, starts[1:]))) for x in (rows.old, rows.new))
        symbols = (np.diff(rows.old, prepend=-1) != 0) & decisions.found
        evidence = decisions.estimate(symbols, self._changes_text(rows.old, rows.rival))
        if truths:
            texts = [truths[sample] for sample in samples]
            lengths = np.array([len(text) for text in texts])
            before, after = (
                100.0 * np.array(list(map(edit_distance, texts, x, strict=False)))
                for x in (old, new)
            )
            rates = (float(each.sum() / max(int(lengths.sum()), 1)) for each in (before, after))
            counted = Evidence(samples, after - before, lengths)
            counted = replace(counted, before=next(rates), after=next(rates))
            evidence = with_counts(evidence, counted, bool(before.sum() < 50 * lengths.sum()))
        edits, lengths = (
            np.array(list(map(edit_distance, old, new, strict=False))),
            np.array(list(map(len, old))),
        )
        changes = [
            Change(
                int(samples[n]), float(edits[n]), *(" ".join(map(str, x[n])) for x in (old, new))
            )
            for n in np.flatnonzero(edits)
        ]
        agreement = 100 * (1 - float(edits.sum() / max(int(lengths.sum()), 1)))
        yield replace(evidence, agreement=agreement, changes=changes)
        yield Evidence(samples, 100.0 * edits, lengths.clip(1), guard=_EDITS, bounded=False)

    def _changes_text(self, answers: Array, rivals: Array) -> Array:
        """False where a frame's rival would only move the edge of a symbol."""
        left, right = np.roll(answers, 1), np.roll(answers, -1)
        stays = (answers == left) != (answers == right)
        stays |= (answers == self.blank) & (left != right)
        joins = (rivals == left) | (rivals == right) | (rivals == self.blank)
        found: Array = ~(stays & joins)
        return found


def edit_distance(first: Array, second: Array) -> int:
    """The Levenshtein distance, worked out a row of its table at a time."""
    steps = row = np.arange(len(second) + 1)
    for count, symbol in enumerate(first, 1):
        best = np.minimum(row[1:] + 1, row[:-1] + (second != symbol))
        row = np.minimum.accumulate(np.r_[count, best] - steps) + steps
    return int(row[-1])
