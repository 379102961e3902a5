"""Classes that the samples do not show, of which no measurement on them can tell anything."""

from collections.abc import Iterable, Sequence

import numpy as np

from onnxshrink.evaluation.metrics.base import Metric
from onnxshrink.evaluation.metrics.decisions import RARE
from onnxshrink.evaluation.pairs import Pair
from onnxshrink.utils.arrays import Array

_SHOWN = 15  # Samples of a class that put about three into each held-out split.
#: With this many samples of scarce classes, the held-out splits show how such classes fare.
_VOUCHING = 20
_LISTED = 5


def unseen_classes(metrics: Sequence[Metric], reference: Iterable[Pair]) -> str | None:
    """A description of the classes that are too scarce to vouch for, if any are.

    ``reference`` is read only until that is settled.
    """
    counts: dict[int, Array] = {}
    open_ = set(range(len(metrics)))
    for pair in reference:
        for index in list(open_):
            if (found := metrics[index].classes_in(pair)) is None:
                open_.remove(index)
                continue
            total = counts[index] = counts.get(index, 0) + found
            if total.min() >= _SHOWN or total[total < 2].sum() >= _VOUCHING:
                open_.remove(index)
        if not open_:
            return None
    for index in sorted(open_ & counts.keys()):
        total, metric = counts[index], metrics[index]
        scarce = np.flatnonzero(total < min(_SHOWN, RARE * total.mean() + 1))
        if len(scarce) and total[scarce].sum() < _VOUCHING:
            names = ", ".join(metric.class_name(int(each)) for each in scarce[:_LISTED])
            more = f" and {len(scarce) - _LISTED} more" if len(scarce) > _LISTED else ""
            return f"{'classes' if len(scarce) > 1 else 'class'} {names}{more} of {metric.output}"
    return None
