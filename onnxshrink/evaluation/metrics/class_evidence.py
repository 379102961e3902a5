"""Telling class scores from other values. A name is a hint, and never proof."""

from dataclasses import replace

import numpy as np

from onnxshrink.data.labels import IGNORED, is_unit_range, sums_to_one
from onnxshrink.evaluation.endings import ARGMAX, SIGMOID, SOFTMAX, THRESHOLD
from onnxshrink.evaluation.metrics.base import joined
from onnxshrink.evaluation.metrics.decisions import ClassScores, Rows, beats_chance
from onnxshrink.evaluation.observation import Observation, Output
from onnxshrink.utils.arrays import Array
from onnxshrink.utils.errors import DataError

LOGITS = r"logit"
_STANDS_OUT = 1.3  # Times the median margin of Gaussian values with the same covariance.
_STANDS_FAR_OUT = 2.5  # The same where few rows make that uncertain.
_LEAST_ROWS, _ENOUGH_ROWS, _MOST_ROWS, _DRAWS = 8, 16, 1024, 1024
_DECIDED = 0.6  # The share of a Sigmoid's values that lie within 0.2 of 0 or 1.
_LEAST_LABELS = 16


def class_axis(output: Output, seen: Observation) -> int:
    """Where the classes would be: 1 or -1, unless the graph or the values show another axis."""
    shape, (kind, stated) = output.shape, output.ending
    if len(shape) < 3:
        return -1
    stated = stated % len(shape) if 0 < stated % len(shape) < len(shape) - 1 else -1
    if kind == ARGMAX:
        return stated
    values = output.values[0]
    values = np.exp(values) if kind == SOFTMAX and values.min(initial=0) < 0 else values
    for axis in (stated, -1, *range(1, len(shape) - 1)):  # A Reshape may have moved a Softmax's.
        if shape[axis] > 1 and sums_to_one(values, axis):
            return axis
    if output.is_fixed(1) != output.is_fixed(-1):
        return 1 if output.is_fixed(1) else -1
    given = [x.shape[1:] for x in seen.batches[0].feed.values() if x.ndim == len(shape)]
    if len(shape) == 3:  # Frames of the input's number, behind fewer classes, as Conv gives them.
        return 1 if any(shape[1] < shape[2] == x[1] != x[0] != shape[1] for x in given) else -1
    # Pixels keep the proportions of the image.
    image = given[0] if given else (1,) * (len(shape) - 1)
    first, last = (
        min(np.ptp(np.log(np.divide(pixels, sides))) for sides in (image[1:], image[:-1]))
        for pixels in (shape[2:], shape[1:-1])
    )
    return 1 if (first, shape[1]) <= (last, shape[-1]) else -1


def over_classes[M: ClassScores](
    kind: type[M], output: Output, seen: Observation, asked: bool, head: str = ""
) -> M | None:
    """The metric, if the output scores classes that exclude each other along one axis.

    ``head`` is how the names of such architectures end in a ``config.json``.
    """
    if not output.is_float or len(output.shape) < 2 or not output.values[0].size:
        return None
    axis = class_axis(output, seen)
    if output.shape[axis] < 2 or not output.is_fixed(axis):
        return None
    probabilities = all(sums_to_one(np.nan_to_num(value), axis) for value in output.values)
    names = seen.class_names(output.shape[axis])
    metric = kind(output.name, axis=axis, probabilities=probabilities, names=names)
    metric = with_labels(metric, seen)
    problem = seen.config.get("problem_type")
    if asked:
        return metric
    if output.ending.kind == ARGMAX:
        return replace(metric, reason="an answer is picked from these scores")
    if output.ending.kind == SOFTMAX or probabilities:
        return replace(metric, reason="it comes from a Softmax")
    if metric.labelled:
        return replace(metric, reason="it predicts the labels")
    if problem == "regression" or output.ending.kind == SIGMOID or _has_targets(output, seen):
        return None
    named = output.is_named(LOGITS)
    if named and head and seen.states(head) and problem != "multi_label_classification":
        return replace(metric, reason="config.json says so")
    if named and seen.labelled and _labelled_rows(metric, seen) is not None:
        return replace(metric, reason="it is named logits, and the labels are its classes")
    stands_out = _winner_stands_out(rows_of(metric, seen))
    if named and stands_out:
        return replace(metric, reason="it is named logits, and one class stands out")
    if named:
        return replace(metric, reason="it is named logits, but may be values", certain=False)
    if stands_out and len(output.shape) == 2:
        return replace(metric, reason="one column stands out, as a class would", certain=False)
    return None


def of_two_classes[M: ClassScores](
    kind: type[M], output: Output, seen: Observation, asked: bool
) -> M | None:
    """The metric, if each entry of the output is a decision of its own."""
    if not output.is_float or not output.flat.size:
        return None
    threshold = output.ending.kind == THRESHOLD
    probabilities = is_unit_range(output.flat) and not threshold
    names = seen.class_names(output.shape[-1]) if len(output.shape) == 2 else ()
    metric = kind(output.name, axis=None, probabilities=probabilities, names=names)
    metric = with_labels(metric, seen)
    if asked:
        return metric
    if threshold:
        return replace(metric, reason="a threshold is applied to these scores")
    if metric.labelled:
        return replace(metric, reason="it predicts the labels")
    if _has_targets(output, seen):
        return None
    if seen.config.get("problem_type") == "multi_label_classification" and names:
        return replace(metric, reason="config.json says so")
    if probabilities and np.mean(np.abs(output.flat - 0.5) > 0.3) > _DECIDED:
        if output.ending.kind == SIGMOID:
            return replace(metric, reason="it comes from a Sigmoid, and is mostly near 0 or 1")
        if output.shape[1:] in ((), (1,)):
            return replace(metric, reason="it looks like a probability", certain=False)
    return None


def rows_of(metric: ClassScores, seen: Observation) -> Array:
    """The original's ``(decisions, classes)`` logits."""
    rows = []
    for pair in seen.pairs():
        logits = metric.logits(pair.arrays(metric.output)[0])
        rows.append(logits[metric.places(pair, logits, logits)])
    found: Array = np.nan_to_num(np.concatenate(rows))
    return found


def with_labels[M: ClassScores](metric: M, seen: Observation) -> M:
    """Labels may be another output's, be left over from another task, or be values to regress."""
    if not seen.labelled or (found := _labelled_rows(metric, seen)) is None:
        return metric
    answers, labels = found
    enough = len(labels) >= _LEAST_LABELS or len(np.unique(labels)) > 2
    return replace(metric, labelled=True) if enough and beats_chance(answers, labels) else metric


def _labelled_rows(metric: ClassScores, seen: Observation) -> tuple[Array, Array] | None:
    """The original's answers and their labels, unless the labels are no classes of the output."""
    try:
        rows = Rows(*joined([replace(metric, labelled=True).decisions(x) for x in seen.pairs()]))
    except DataError:
        return None
    return rows.old[rows.label != IGNORED], rows.label[rows.label != IGNORED]


def _has_targets(output: Output, seen: Observation) -> bool:
    """Whether the labels are real numbers, one for each entry of the output."""
    labels = [batch.labels for batch in seen.batches if batch.labels is not None]
    if not labels or labels[0].dtype.kind != "f" or labels[0].size != output.values[0].size:
        return False
    return any((each != np.rint(each)).any() for each in labels)


def _winner_stands_out(rows: Array) -> bool:
    """Whether the largest column varies, and leads by more than it would in a Gaussian cloud."""
    rng = np.random.default_rng(0)
    rows = rng.permutation(rows)[:_MOST_ROWS].astype(np.float64).clip(-1e4, 1e4)
    if len(rows) < _LEAST_ROWS or np.bincount(rows.argmax(axis=1)).max() > 0.97 * len(rows):
        return False
    rows -= rows.mean(axis=1, keepdims=True)
    mean = rows.mean(axis=0)
    enough = len(rows) >= max(2 * rows.shape[1], _ENOUGH_ROWS)
    if len(rows) >= rows.shape[1]:
        cloud = mean + rng.standard_normal((_DRAWS, len(rows))) @ (rows - mean) / len(rows) ** 0.5
    else:  # Too few rows show no covariance.
        cloud = rows.std() * rng.standard_normal((_DRAWS // 16, rows.shape[1]))

    def lead(values: Array) -> float:
        return float(np.median(np.diff(np.partition(values, -2)[:, -2:])))

    return lead(rows) > (_STANDS_OUT if enough else _STANDS_FAR_OUT) * lead(cloud)
