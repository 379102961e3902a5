"""``boxes``: the per cent of detections that are lost, by matching each with its best counterpart.

A box counts by how far its score is above a floor, so one that was barely reported may come and
go. It is lost altogether without a match of its class. Otherwise it is lost in part, by the squares
of what its overlap and its score are off: the original's own errors add to those in quadrature, and
average precision falls with the sum.
"""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np

from onnxshrink.evaluation.evidence import Change, Evidence, Scale
from onnxshrink.evaluation.metrics.base import AS_ASKED, Metric
from onnxshrink.evaluation.metrics.box_layouts import Detections, Layout, find_layout
from onnxshrink.evaluation.observation import Observation, Output
from onnxshrink.evaluation.pairs import Broken, Pair
from onnxshrink.utils.arrays import Array
from onnxshrink.utils.errors import DataError

_FLOOR = 0.2  # Boxes count from this score, or from half of the highest if that is less.
_LOST_OVERLAP, _LOST_SCORE = 0.35, 0.5  # What 1 - IoU, and the change of score, are for a lost box.
_MOST_ROWS = 512  # Only this many of an image's highest-scoring rows are matched.
_EXTRAS = Scale("masks and points", "% error", 15.0, 2.0)
_CLASS = Scale("worst class", "% of its boxes", 10.0)
_ENOUGH = 8.0  # The weight of boxes from which a class is checked on its own.


@dataclass(frozen=True, kw_only=True)
class Boxes(Metric):
    name = "boxes"
    unit = "% of the boxes"
    default_limit = 2.0
    joins = False

    layout: Layout
    floor: float = _FLOOR
    corners: bool = True  #: Whether a box is two corners, and not a centre and a size.

    @classmethod
    def recognize(cls, output: Output, seen: Observation, asked: bool) -> Self | None:
        if (layout := find_layout(output, seen, asked)) is None:
            return None
        reason = "it comes from NMS" if layout.suppressed else "it holds boxes with scores"
        return cls(output.name, AS_ASKED if asked else reason, layout=layout)

    @property
    def outputs(self) -> tuple[str, ...]:
        return *self.layout.outputs, *self.layout.counts

    def for_probes(self) -> Metric | None:
        return None if self.layout.suppressed else self

    def _read(self, run: dict[str, Any]) -> list[Detections]:
        tables = self.layout.tables(run)
        if np.isnan(tables).any():
            raise Broken("it is not finite")
        found = []
        for each in map(self.layout.read, tables):
            best = np.argsort(-each.scores)[:_MOST_ROWS]
            found.append(Detections(*(field[best[each.scores[best] > 0]] for field in each)))
        return found

    def fitted(self, reference: Iterable[Pair]) -> Self:
        found = [each for pair in reference for each in self._read(pair.expected)]
        scores, boxes = (np.concatenate([x[field] for x in found]) for field in (1, 0))
        floor = min(_FLOOR, float(scores.max(initial=0)) / 2)
        boxes = boxes[scores > floor]
        if not len(boxes):
            raise DataError(
                "The original finds no box in the held-out samples, so no result can be judged. "
                "Give images with objects in them, with --data."
            )
        return replace(self, floor=floor, corners=bool((boxes[:, 2:] >= boxes[:, :2]).all()))

    def extract(self, pair: Pair) -> Any:
        olds, news = self._read(pair.expected), self._read(pair.actual)
        if len(olds) != len(news):
            raise Broken("its shape changes")
        return [
            (sample, self._match(old, new), self._match(new, old))
            for sample, (old, new) in enumerate(zip(olds, news, strict=True), pair.first)
        ]

    def _match(self, wanted: Detections, offered: Detections) -> Array:
        """For each wanted box: its weight, loss and key, and the error and size of its extras."""
        floor = self.floor
        if self.layout.suppressed and len(offered.scores) >= len(wanted.scores) > 1:
            floor = max(floor, float(wanted.scores.min()))  # The list may be full, and cut there.
        boxes, scores, keys, extras = (field[wanted.scores > floor] for field in wanted)
        misfit = np.square((1 - self._overlaps(boxes, offered.boxes)) / _LOST_OVERLAP)
        misfit += np.square((scores[:, None] - offered.scores) / _LOST_SCORE)
        misfit[keys[:, None] != offered.keys] = 1
        losses, errors, sizes = misfit.min(axis=1, initial=1), *np.zeros((2, len(boxes)))
        if (matched := losses < 1).any() and extras.shape[1]:
            own, theirs = extras[matched], offered.extras[misfit[matched].argmin(axis=1)]
            errors[matched] = np.square(own - theirs).sum(axis=1)
            sizes[matched] = np.square(own - own.mean()).sum(axis=1)
        return np.stack([(scores - floor) / (1 - floor + 1e-12), losses, keys, errors, sizes])

    def _overlaps(self, first: Array, second: Array) -> Array:
        if not self.corners:
            first, second = (
                np.hstack([a[:, :2] - a[:, 2:] / 2, a[:, :2] + a[:, 2:] / 2])
                for a in (first, second)
            )
        sides = np.minimum(first[:, None, 2:], second[:, 2:])
        both = (sides - np.maximum(first[:, None, :2], second[:, :2])).clip(0).prod(axis=2)
        areas = [(a[:, 2:] - a[:, :2]).clip(0).prod(axis=1) for a in (first, second)]
        same = (first[:, None] == second).all(axis=2)  # A box of no area still matches itself.
        either = (areas[0][:, None] + areas[1] - both).clip(1e-30)
        return np.asarray(np.where(same, 1.0, both / either))

    def evidence(self, parts: Sequence[Any]) -> Iterator[Evidence]:
        images = [image for part in parts for image in part]
        changes = [
            Change(sample, size, f"{old.shape[1]} boxes", f"{lost} lost, {new} new")
            for sample, old, found in images
            for lost, new in [[int((each[1] == 1).sum()) for each in (old, found)]]
            if (size := float(old[0] @ old[1] + found[0] @ found[1])) and lost + new
        ]
        for side, part in ((1, "missed"), (2, "false")):
            samples = np.concatenate([np.full(x[side].shape[1], x[0]) for x in images])
            weights, losses, keys, errors, sizes = np.hstack([x[side] for x in images])
            lost = 100 * weights * losses
            yield Evidence(samples, lost, weights, part=part, changes=changes)
            if sizes.any():
                yield Evidence(samples, 1e4 * errors, sizes, guard=_EXTRAS)
            for key in np.unique(keys) if side == 1 else ():
                if weights[own := keys == key].sum() >= _ENOUGH:
                    guard = Evidence(samples[own], lost[own], weights[own], guard=_CLASS)
                    yield replace(guard, part=f"class {key:.0f}", bounded=False)

    def classes_in(self, pair: Pair) -> Array | None:
        if len(self.layout.scores) < 2:
            return None
        counts = np.zeros(len(self.layout.scores))
        for each in self._read(pair.expected):
            counts[np.unique(each.keys[each.scores > _FLOOR])] += 1
        no_object = self.layout.no_object
        if no_object is not None:
            counts[no_object] = counts.max()
        return None if self.layout.keys else counts
