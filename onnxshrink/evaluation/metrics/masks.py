"""``iou``: points of mean intersection over union lost, for a class at each pixel."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np

from onnxshrink.data.labels import IGNORED
from onnxshrink.evaluation.evidence import Evidence, Scale
from onnxshrink.evaluation.metrics.class_evidence import LOGITS, of_two_classes, over_classes
from onnxshrink.evaluation.metrics.decisions import ClassScores, Decisions, Rows, with_counts
from onnxshrink.evaluation.observation import Observation, Output
from onnxshrink.evaluation.pairs import Pair
from onnxshrink.utils.arrays import Array

_CHANGED = Scale("changed masks", "points of IoU with the original's", 5.0)
_LEAST_PIXELS = 64  # A class that has fewer among those drawn counts as having this many.
_VOID = 255  # The label of an unlabelled pixel in most data sets.


@dataclass(frozen=True)
class Masks(ClassScores):
    """Of two classes only the smaller counts, as the foreground."""

    name = "iou"
    unit = "points of mean IoU"

    @classmethod
    def recognize(cls, output: Output, seen: Observation, asked: bool) -> Self | None:
        if len(output.shape) > 3 and (
            found := over_classes(cls, output, seen, asked, "Segmentation")
        ):
            return found
        if len(output.shape) < 3 or seen.runs_over_tokens(output):
            return None
        if (found := of_two_classes(cls, output, seen, asked)) is not None:
            # A Sigmoid also ends models that draw images, which only ``error`` judges well.
            return (
                found
                if found.labelled or asked
                else replace(found, certain=not found.probabilities)
            )
        if output.is_float and len(output.shape) == 4 and 1 in output.shape[1:]:
            if not output.is_named(f"{LOGITS}|mask"):
                return None
            return cls(
                output.name, "it is named like a mask, but may be values", None, certain=False
            )
        return None

    def labels(self, pair: Pair, shape: tuple[int, ...]) -> Array:
        given = pair.batch.labels
        if given is not None and given.dtype.kind in "iu" and shape[-1] <= _VOID:
            given = np.where(given == _VOID, IGNORED, given.astype(np.int64))
        return super().labels(replace(pair, batch=pair.batch._replace(labels=given)), shape)

    @property
    def teaches_labels(self) -> bool:
        return False

    def evidence(self, parts: Sequence[Any]) -> Iterator[Evidence]:
        sizes = np.bincount(np.concatenate([part.old for part in parts]), minlength=2)
        decisions = Decisions(parts, int(sizes.argmax()))
        rows = decisions.rows
        sizes = np.pad(sizes, (0, max(int(rows.rival.max(initial=0)) + 1 - len(sizes), 0)))
        counted = sizes > 0 if len(sizes) > 2 else np.arange(2) != sizes.argmax()
        # A pixel that changes leaves the intersection of one class, and joins the union of another.
        worth = len(rows.old) / np.maximum(sizes, _LEAST_PIXELS) / counted.sum()
        worth = np.where(counted | (sizes == 0), worth, 0)
        costs, weights = worth[rows.old] + worth[rows.rival], np.ones(len(rows.old))
        evidence = decisions.estimate(weights, costs)
        if (rows.label != IGNORED).any():
            evidence = with_counts(evidence, _counted(rows), True)
        yield replace(evidence, agreement=_mean_iou(rows.old, rows.new)[0])
        yield decisions.changed(_CHANGED, weights, costs)
        yield decisions.calibration(decisions.found)
        yield from decisions.by_class(self, rows.old, rows.rival)


def _mean_iou(truth: Array, answers: Array) -> tuple[float, Array]:
    """The mean IoU in points over the classes in ``truth``, and each pixel's influence on it."""
    size = int(max(truth.max(initial=0), answers.max(initial=0))) + 1
    right, present = truth == answers, np.bincount(truth, minlength=size) > 0
    both = np.bincount(truth[right], minlength=size)
    either = (
        np.bincount(truth, minlength=size) + np.bincount(answers, minlength=size) - both
    ).clip(1)
    iou, worth = both / either, 100 * present / max(int(present.sum()), 1) / either
    influence = worth[truth] * (right - iou[truth]) - worth[answers] * iou[answers] * ~right
    return float(worth @ both), influence


def _counted(rows: Rows) -> Evidence:
    known = rows.label != IGNORED
    (before, old), (after, new) = (
        _mean_iou(rows.label[known], x[known]) for x in (rows.old, rows.new)
    )
    losses = before - after + (old - new) * len(old)
    return Evidence(rows.sample[known], losses, np.ones(len(old)), before=before, after=after)
