"""Inputs with columns that are the same in all samples, such as a flag that none of them sets.

A fit takes such a column for part of the bias, and a search would drop all that serves it.
"""

from collections.abc import Collection, Iterator, Sequence
from dataclasses import replace

import numpy as np

from onnxshrink.data.samples import Batch, Samples
from onnxshrink.data.spool import Spool
from onnxshrink.data.text_input import role_of
from onnxshrink.evaluation.conditions import OnDerivedInputs
from onnxshrink.evaluation.metrics.base import Metric
from onnxshrink.evaluation.splits import spread
from onnxshrink.utils.arrays import Array

_LEAST, _GLANCE = 16, 512  # Samples that show a column to be constant.
_WORK, _FEWEST, _MOST = 1e11, 8, 256  # Multiplies for the derived samples, and their number.


def with_flags_set(
    metrics: Sequence[Metric], samples: Samples, skipped: Collection[str], work: float
) -> Iterator[OnDerivedInputs]:
    """For each input of features, samples in each of which one constant 0 or 1 is the other."""
    if len(samples) < _LEAST or samples.synthetic:
        return
    some = spread(replace(samples, tokens=()), _GLANCE).batched(1)
    for name, first in samples.first.feed.items():
        if first.ndim > 2 or first.dtype.kind not in "fiub" or name in skipped or role_of(name):
            continue
        if not (columns := _constant_flags((batch.feed[name] for batch in some), first)).size:
            continue
        records: Spool[Batch] = Spool()
        for number in range(int(np.clip(_WORK / work, _FEWEST, _MOST))):
            feed, _, mask = some.batch(number % len(some))
            table = feed[name].reshape(len(np.atleast_1d(first)), -1).copy()
            column = columns[number * max(len(columns) // _MOST, 1) % len(columns)]
            table[:, column] = table[:, column] == 0
            records.append(Batch(feed | {name: table.reshape(first.shape)}, None, mask))
        derived = replace(samples, records=records, indices=range(len(records)), tokens=())
        yield OnDerivedInputs(f"with constant columns of {name} changed", metrics, derived)


def _constant_flags(arrays: Iterator[Array], first: Array) -> Array:
    rows = len(np.atleast_1d(first))
    values = first.reshape(rows, -1)[:1]
    constant = ((values == 0) | (values == 1)).all(axis=0)
    for array in arrays:
        if array.shape != first.shape or not constant.any():
            return np.zeros(0, int)
        constant &= (array.reshape(rows, -1) == values).all(axis=0)
    return np.flatnonzero(constant)
