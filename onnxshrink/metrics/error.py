"""``error``: RMS error in per cent of the output's spread. The worst output counts.

Columns of very different size, such as scores beside pixel boxes, are judged apart, so that
the large ones cannot drown the small. An output that is not a float counts by the per cent of
its entries that change.
"""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Iterable, Sequence

import numpy as np

from onnxshrink.arrays import Array
from onnxshrink.data.padding import without_padding
from onnxshrink.metrics.base import (
    BROKEN,
    Metric,
    Pair,
    Score,
    guided,
    jackknife,
    jackknifed_samples,
)

_GAP = 6.0  # Columns are judged apart where their sizes jump by this factor.
_DENSE = 0.25  # A column that is zero more often says too little about its size.
_MASKED, _FILL = 1e30, -5e3
_PARTS = 16
_COUNT, _NONZERO, _SUM, _SQUARES, _ERROR = range(5)


class Error(Metric):
    name = "error"
    unit = "% error"
    default_limit = 5.0
    power = 2.0

    def judge(self, pairs: Iterable[Pair]) -> Score:
        outputs: defaultdict[str, _Output] = defaultdict(_Output)
        sizes: list[int] = []
        for index, pair in enumerate(pairs):
            mask, tensors = pair.batch.mask, list(pair.tensors())
            sizes.append(min((len(np.atleast_1d(each)) for _, each, _ in tensors), default=1))
            for name, expected, actual in tensors:
                if expected.shape != actual.shape:
                    return BROKEN
                expected, actual = without_padding(expected, mask), without_padding(actual, mask)
                if not outputs[name].add(index % _PARTS, expected, actual):
                    return BROKEN
        groups = [group for output in outputs.values() for group in output.groups()]

        def worst(parts: Sequence[int]) -> float:
            errors = [_percent(group[list(parts)].sum(axis=0)) for group in groups]
            counts = (output.changes[list(parts)].sum(axis=0) for output in outputs.values())
            return max([0.0, *errors, *(100 * float(new / max(total, 1)) for new, total in counts)])

        score = Score(worst(range(_PARTS)), jackknife(min(len(sizes), _PARTS), worst))
        return guided(score, jackknifed_samples(sizes))


def _filled(expected: Array, actual: Array) -> Array:
    """Where both hold a mask's stand-in for minus infinity, which would pass for spread."""
    low = expected < _FILL
    rest = np.abs(expected[~low]).max(initial=0) if not low.all() else np.inf
    filled: Array = low & (expected < -10 * rest) & (np.abs(actual - expected) < -1e-3 * expected)
    return filled


def _percent(sums: Array) -> float:
    if not sums[_ERROR]:
        return 0.0
    square, mean = sums[_SQUARES] / sums[_COUNT], sums[_SUM] / sums[_COUNT]
    spread = max(square - mean**2, 1e-6 * square, 1e-24)
    return 100 * math.sqrt(sums[_ERROR] / sums[_COUNT] / spread)


class _Output:
    """Sums for one output, per part of the samples: overall, and per column along some axes."""

    def __init__(self) -> None:
        self._sums: dict[int, Array | None] = {}
        self.changes = np.zeros((_PARTS, 2))  #: If it is no float: entries changed, and in all.

    def add(self, part: int, expected: Array, actual: Array) -> bool:
        """False if the result is not finite where the original is, or the other way round."""
        if expected.dtype.kind != "f":
            self.changes[part] += np.sum(expected != actual), expected.size
            return True
        expected, actual = np.atleast_1d(expected.astype(np.float64), actual.astype(np.float64))
        usable = np.abs(expected) < _MASKED
        if not np.array_equal(usable, np.abs(actual) < _MASKED):
            return False
        usable &= ~_filled(np.where(usable, expected, 0), np.where(usable, actual, 0))
        expected, actual = np.where(usable, expected, 0), np.where(usable, actual, 0)
        terms = usable, expected != 0, expected, np.square(expected), np.square(actual - expected)
        self._count(0, part, np.array([[term.sum()] for term in terms]))
        for axis in {1, expected.ndim - 1} if expected.ndim > 1 else ():
            if expected.min(initial=0) < 0 or not np.allclose(expected.sum(axis), 1, atol=0.01):
                others = tuple(other for other in range(expected.ndim) if other != axis)
                self._count(axis, part, np.array([term.sum(others) for term in terms]))
        return True

    def _count(self, key: int, part: int, sums: Array) -> None:
        if key not in self._sums:
            self._sums[key] = np.zeros((_PARTS, *sums.shape))
        if (total := self._sums[key]) is not None and total.shape[1:] == sums.shape:
            total[part] += sums
        else:  # The axis varies in length, so it holds no columns.
            self._sums[key] = None

    def groups(self) -> list[Array]:
        """The ``(parts, sums)`` of the whole output and of each set of like-sized columns."""
        groups = []
        for sums in self._sums.values():
            if sums is None:
                continue
            total = sums.sum(axis=0)
            size = np.sqrt(total[_SQUARES] / total[_COUNT].clip(1))
            dense = (total[_NONZERO] >= _DENSE * total[_COUNT]) & (
                size > 1e-6 * size.max(initial=0)
            )
            order = np.flatnonzero(dense)[np.argsort(size[dense])]
            cuts = np.flatnonzero(size[order][1:] > _GAP * size[order][:-1]) + 1
            sets: Sequence[Array | slice]
            sets = np.split(order, cuts) if len(cuts) else [slice(None)]
            groups += [sums[:, :, columns].sum(axis=2) for columns in sets]
        return groups
