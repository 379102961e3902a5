"""Reading detections from the layouts in which detectors give them."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np
from scipy import special

from onnxshrink.data.labels import is_unit_range
from onnxshrink.evaluation.endings import NMS
from onnxshrink.evaluation.observation import Observation, Output
from onnxshrink.runtime.session import as_array
from onnxshrink.utils.arrays import Array

_BOX_NAMES = r"box|det"
_LEAST_ANCHORS = 48  # Rows of an output whose values alone say that it holds candidates.
_MOSTLY_EMPTY = 0.3  # The most that the mean score of candidates comes to.


class Detections(NamedTuple):
    """The rows of one image or, where rows name their image, of a batch."""

    boxes: Array  #: ``(rows, 4)``, as the model gives them.
    scores: Array
    keys: Array  #: The class. Only rows of one key match.
    extras: Array  #: ``(rows, values)``: masks, key points, and whatever else goes with a box.


@dataclass(frozen=True)
class Layout:
    """The outputs are joined into one table with a row for each box. The rest are its columns."""

    outputs: tuple[str, ...]
    box: tuple[int, ...]
    scores: tuple[int, ...]
    keys: tuple[int, ...] = ()
    objectness: int | None = None  #: A column by which the scores are multiplied.
    activation: str = ""  #: ``softmax`` or ``sigmoid``, for logits.
    no_object: int | None = None  #: The place in ``scores`` of the class for no object.
    batched: bool = True
    columns_first: bool = False
    suppressed: bool = False  #: Whether the model has dropped the rows of low scores itself.
    counts: tuple[str, ...] = ()  #: Outputs that only say how many rows there are.

    def tables(self, run: Mapping[str, Any]) -> Array:
        """The outputs as one ``(images, rows, columns)`` table."""
        arrays = [as_array(run[name]) for name in self.outputs]
        arrays = [a if self.batched else a[None] for a in arrays]
        if self.columns_first:
            return arrays[0].swapaxes(1, 2).astype(np.float64)
        flat = (a.reshape(*a.shape[:2], int(np.prod(a.shape[2:]))) for a in arrays)
        return np.concatenate(list(flat), axis=2, dtype=np.float64)

    def read(self, table: Array) -> Detections:
        scores = table[:, self.scores]
        if self.activation:
            softmax = self.activation == "softmax"
            scores = special.softmax(scores, axis=1) if softmax else special.expit(scores)
        if self.no_object is not None:
            scores[:, self.no_object] = 0
        if self.objectness is not None:
            scores = scores * table[:, [self.objectness]]
        keys = scores.argmax(axis=1)
        for column in self.keys:
            keys = 100_003 * keys + table[:, column].astype(np.int64)
        used = (*self.box, *self.scores, *self.keys, self.objectness)
        extras = np.delete(table, [column for column in used if column is not None], axis=1)
        return Detections(table[:, self.box], scores.max(axis=1), keys, extras)


def find_layout(output: Output, seen: Observation, asked: bool) -> Layout | None:
    """The layout of the detections of which ``output`` holds the boxes, if it does."""
    raw = [as_array(run[output.name]) for run in seen.runs]
    if not output.is_float or raw[0].ndim not in (2, 3):
        return None
    suppressed = output.ending.kind == NMS
    named = output.is_named(_BOX_NAMES) or seen.states("ObjectDetection")
    hinted = asked or named or output.ending.picks_rows
    if raw[0].shape[-1] == 4:
        return _apart(output, seen, raw, suppressed) if hinted else None
    if raw[0].ndim == 2 and not (suppressed or asked):
        return None
    rows = [each.shape[-2] for each in raw]
    turned = not suppressed and raw[0].ndim == 3 and 4 < min(rows) == max(rows) < raw[0].shape[2]
    layout = Layout((output.name,), (), (), columns_first=turned, suppressed=suppressed)
    layout = replace(layout, batched=raw[0].ndim == 3)
    if len({each.shape[1 if turned else -1] for each in raw}) > 1:
        return None
    return _packed(layout, _all_rows(layout, seen), hinted, raw[0].shape[2 if turned else -2])


def _all_rows(layout: Layout, seen: Observation) -> Array:
    tables = [layout.tables(run) for run in seen.runs]
    rows: Array = np.concatenate([each.reshape(-1, each.shape[2]) for each in tables])
    return np.where(np.isfinite(rows), rows, 0)


def _are_whole(table: Array) -> Array:
    found: Array = (table == np.rint(table)).all(axis=0)
    return found


def _packed(layout: Layout, table: Array, hinted: bool, rows: int) -> Layout | None:
    """One output: four coordinates, with a score and a class, or with a score for each class."""
    width = table.shape[1]
    if width < 5 or not len(table):
        return None
    unit = np.array([is_unit_range(column) for column in table.T])
    whole = _are_whole(table)
    if layout.suppressed or (width in (6, 7) and 0 < whole.sum() <= width - 5):
        free = np.flatnonzero(~whole).tolist()
        free = free if len(free) >= 5 else [0, 1, 2, 3, *[x for x in free if x > 3]]
        if len(free) < 5 or not (unit[free[4]] or unit[free[0]]):
            return None
        score_last = unit[free[4]] and not (unit[free[0]] and free[0] == 2 and width == 7)
        box, score = (free[:4], free[4]) if score_last else (free[1:5], free[0])
        keys = tuple(x for x in np.flatnonzero(whole).tolist() if x not in box)[:2]
        found = replace(layout, box=tuple(box), scores=(score,), keys=keys)
    else:
        end = 4 + int(np.argmin(np.r_[unit[4:], False]))
        if end == 4 or (rows < _LEAST_ANCHORS and not hinted):
            return None
        scores, objectness = tuple(range(4, end)), None
        if end > 5 and table[:, 5:end].max(axis=1).mean() > max(3 * table[:, 4].mean(), 0.1):
            scores, objectness = scores[1:], 4
        found = replace(layout, box=(0, 1, 2, 3), scores=scores, objectness=objectness)
    detections = found.read(table)
    in_pixels = detections.boxes[:, 2:].min() >= 0 and detections.boxes.max() > 8
    return found if hinted or (in_pixels and detections.scores.mean() < _MOSTLY_EMPTY) else None


def _apart(output: Output, seen: Observation, raw: list[Array], suppressed: bool) -> Layout | None:
    """Boxes in one output, and their scores, classes and masks in others with the same rows."""
    lead = raw[0].ndim - 1

    def shares_rows(name: str) -> bool:
        shapes = (as_array(run[name]).shape[:lead] for run in seen.runs)
        return all(shape == each.shape[:lead] for shape, each in zip(shapes, raw, strict=True))

    given = {value.name for value in seen.model.graph.outputs} - {output.name}
    numbers = [x for x in seen.outputs.values() if x.name in given and x.flat.dtype.kind in "fiu"]
    others = [each.name for each in numbers if shares_rows(each.name)]
    counts = tuple(x.name for x in numbers if x.name not in others and x.is_named("num|count"))
    layout = Layout((output.name, *others), (0, 1, 2, 3), (), batched=lead == 2, counts=counts)
    table = _all_rows(layout, seen)
    if not len(table) or (table[:, 2:4] < 0).mean() > 0.05:  # Offsets from anchors are no boxes.
        return None
    start, keys, found = 4, list[int](), None
    for name in others:
        shape = as_array(seen.runs[0][name]).shape[lead:]
        columns = tuple(range(start, start := start + int(np.prod(shape))))
        values = table[:, columns]
        if len(columns) == 1 and _are_whole(values).all():
            keys.append(columns[0])
        elif found is None and len(shape) < 2 and (is_unit_range(values) or len(shape) == 1):
            found = _scored(replace(layout, scores=columns, suppressed=suppressed), values)
    return found and replace(found, keys=tuple(keys[:2]))


def _scored(layout: Layout, values: Array) -> Layout:
    """With a class for no object, which most rows then have, the scores are a Softmax's."""
    commonest = int(np.bincount(values.argmax(axis=1)).argmax())
    at_an_end = values.shape[1] > 1 and commonest in (0, values.shape[1] - 1)
    sure = values[:, commonest] > (0.5 if is_unit_range(values) else 0)
    no_object = commonest if at_an_end and sure.mean() > 0.5 else None
    if is_unit_range(values):
        return replace(layout, no_object=no_object)
    return replace(
        layout, no_object=no_object, activation="sigmoid" if no_object is None else "softmax"
    )
