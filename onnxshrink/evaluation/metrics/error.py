"""``error``: the RMS error of each column, in per cent of that column's own spread."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple, Self

import numpy as np
from scipy import special

from onnxshrink.data.labels import sums_to_one
from onnxshrink.evaluation.evidence import Evidence, Scale
from onnxshrink.evaluation.metrics.base import Metric, joined
from onnxshrink.evaluation.observation import Observation, Output
from onnxshrink.evaluation.pairs import Broken, Pair
from onnxshrink.utils.arrays import Array

#: Of more columns than this, the mean counts, and the worst has a looser limit.
NARROW = 32
_WORST_COLUMN = Scale("worst column", "% error", 15.0, 2.0)
#: A rare kind of sample may hold all of the error, and a quiet signal may drown in it.
_WORST_SAMPLES = Scale("worst samples", "% error", 25.0, 2.0)
_QUIET_SAMPLES = Scale("quiet samples", "% error", 25.0, 2.0)
_TAIL, _SIGNAL = 50, 64  # The worst are one sample in this many. A signal has this many entries.
_SILENCE = 0.03  # A sample counts as having at least this share of the usual spread.
_MOST_SETS = 256  # Still more columns are checked in sets of neighbours.
_CANDIDATES = 3  # The columns of the largest estimates, of which the largest bound counts.
_ENOUGH = 8  # Samples that show an entry's own mean, and nonzero values that show a spread.
_GAP = 6.0  # Pooled columns are judged apart where their sizes jump by this factor.
_DENSE = 0.25  # A pooled column that is zero more often says too little about its size.
_MASKED, _FILL = 1e30, -5e3
_COUNT, _NONZERO, _SUM, _SQUARES = range(4)


class _Columns(NamedTuple):
    """One way to cut an output into sets of columns."""

    axis: int  #: 0 for the output as a whole.
    variance: Array  #: The variance of each column.
    order: Array  #: The columns, set by set.
    starts: Array  #: Where each set starts in ``order``.


@dataclass(frozen=True)
class Error(Metric):
    """Columns lie along axis 1 and along the last axis, where those have a fixed size.

    With ``pooled``, columns of like size share one spread, which includes the differences between
    their means. That suits class scores, and outputs that made-up inputs hardly move.
    """

    name = "error"
    unit = "% error"
    default_limit = 5.0
    power = 2.0

    pooled: bool = False
    columns: bool = True  #: False takes the output as a whole.
    slack: float = 1.0  #: A factor on the limit.
    cuts: tuple[_Columns, ...] = field(default=(), repr=False, compare=False)

    @classmethod
    def recognize(cls, output: Output, seen: Observation, asked: bool) -> Self | None:
        if not output.is_float:
            return None
        return (
            cls(output.name) if asked else cls(output.name, "nothing marks it as more than values")
        )

    @property
    def scale(self) -> Scale:
        return super().scale._replace(limit=self.slack * super().scale.limit)

    def for_probes(self) -> Metric:
        return self

    def fitted(self, reference: Iterable[Pair]) -> Self:
        sums: dict[int, Array | None] = {}
        entries: dict[int, Array | None] = {}

        def add(totals: dict[int, Array | None], key: int, more: Array) -> None:
            total = totals.setdefault(key, np.zeros_like(more))
            fits = total is not None and total.shape == more.shape
            totals[key] = total + more if total is not None and fits else None

        ranks = set()
        for pair in reference:
            values, _, usable = self._usable(pair)
            ranks.add(values.ndim)
            terms = usable, values != 0, values, np.square(values)
            each = np.stack([term.sum(axis=0, dtype=np.float64) for term in terms])
            add(entries, 0, each)
            add(sums, 0, _by_column(each, 0))
            for axis in {1, values.ndim - 1} if values.ndim > 1 else ():
                tokens = axis == 1 and pair.real(values.shape).shape[1] > 1
                if tokens or (values.size and sums_to_one(values, axis)):
                    sums[axis] = None
                add(sums, axis, _by_column(each, axis))
        whole = sums.pop(0, None)
        if whole is None:
            return self
        columns = {axis: total for axis, total in sums.items() if total is not None}
        columns = columns if len(ranks) == 1 and self.columns else {}
        if self.pooled:
            cuts = [_pooled(axis, total) for axis, total in {0: whole, **columns}.items()]
        else:
            cuts = [
                _own(axis, total, entries[0]) for axis, total in (columns or {0: whole}).items()
            ]
        return replace(self, cuts=tuple(cuts))

    def values(self, pair: Pair) -> tuple[Array, Array]:
        """What is compared, of the original and of the result."""
        old, new = pair.arrays(self.output)
        return old.astype(np.float64), new.astype(np.float64)

    def _usable(self, pair: Pair) -> tuple[Array, Array, Array]:
        """Both outputs, zero where they do not count, and where they do."""
        old, new = self.values(pair)
        usable = np.abs(old) < _MASKED
        if not np.array_equal(usable, np.abs(new) < _MASKED):
            raise Broken("it is not finite")
        old, new = np.where(usable, old, 0), np.where(usable, new, 0)
        usable &= pair.real(old.shape) & ~_filled(old, new)
        return old * usable, new * usable, usable

    def extract(self, pair: Pair) -> Any:
        old, new, usable = self._usable(pair)
        squares, found = np.square(new - old), [pair.first + np.arange(len(old))]
        rows = [each.reshape(len(old), -1 if old.size else 0) for each in (squares, old, usable)]
        count = rows[2].sum(axis=1)
        own = np.square(rows[1]).sum(axis=1) - np.square(rows[1].sum(axis=1)) / count.clip(1)
        found += [rows[0].sum(axis=1), own, count]
        for cut in self.cuts:
            for term in (
                _by_column(squares, cut.axis) / cut.variance,
                _by_column(usable, cut.axis),
            ):
                found.append(np.add.reduceat(term[:, cut.order], cut.starts, axis=1, dtype=float))
        return found

    def evidence(self, parts: Sequence[Any]) -> Iterator[Evidence]:
        samples, squares, own, entries, *sums = joined(parts)
        for cut, errors, counts in zip(self.cuts, sums[::2], sums[1::2], strict=True):
            errors, guard = 1e4 * errors, None
            if len(cut.starts) > NARROW and not self.pooled:
                yield Evidence(samples, errors.sum(axis=1), counts.sum(axis=1))
                guard = self._loosened(_WORST_COLUMN)
            errors = errors if self.pooled else _steadied(errors, counts)
            means = errors.sum(axis=0) / counts.sum(axis=0).clip(1)
            for index in np.argsort(-means)[:_CANDIDATES]:
                part = f"column {cut.order[cut.starts[index]]}" if len(cut.starts) > 1 else ""
                yield Evidence(samples, errors[:, index], counts[:, index], guard=guard, part=part)
            if not self.pooled:
                yield from self._worst_samples(samples, errors.sum(axis=1), counts.sum(axis=1))
        if not self.pooled and len(entries) and np.median(entries) >= _SIGNAL and own.sum() > 0:
            floor = _SILENCE**2 * entries * own.sum() / entries.sum()
            relative = 1e4 * squares / np.maximum(own, floor).clip(1e-300)
            yield Evidence(samples, relative, guard=self._loosened(_QUIET_SAMPLES), bounded=False)

    def _loosened(self, guard: Scale) -> Scale:
        return guard._replace(limit=self.slack * guard.limit)

    def _worst_samples(self, samples: Array, errors: Array, counts: Array) -> Iterator[Evidence]:
        if (worst := np.argsort(-errors / counts.clip(1))[: len(errors) // _TAIL]).size:
            guard = self._loosened(_WORST_SAMPLES)
            yield Evidence(samples[worst], errors[worst], counts[worst], None, guard, bounded=False)


def _by_column(values: Array, axis: int) -> Array:
    """The sums over all axes but the first and this one. Axis 0 gives a single column."""
    others = tuple(other for other in range(1, values.ndim) if other != axis)
    found: Array = values.sum(axis=others)
    return found if axis else found[:, None]


def _filled(expected: Array, actual: Array) -> Array:
    """Where both hold a mask's stand-in for minus infinity, which would pass for spread."""
    low = expected < _FILL
    if not low.any():
        return low
    rest = np.abs(expected[~low]).max(initial=0) if not low.all() else np.inf
    filled: Array = low & (expected < -10 * rest) & (np.abs(actual - expected) < -1e-3 * expected)
    return filled


def _squared_deviations(sums: Array) -> Array:
    found: Array = (sums[_SQUARES] - np.square(sums[_SUM]) / sums[_COUNT].clip(1)).clip(0)
    return found


def _pooled_variance(sums: Array) -> float:
    total = sums.sum(axis=1)
    count = max(total[_COUNT], 1)
    return float(max(_squared_deviations(total), 1e-6 * total[_SQUARES], 1e-24 * count) / count)


def _pooled(axis: int, sums: Array) -> _Columns:
    size = np.sqrt(sums[_SQUARES] / sums[_COUNT].clip(1))
    dense = (sums[_NONZERO] >= _DENSE * sums[_COUNT]) & (size > 1e-6 * size.max(initial=0))
    order = np.flatnonzero(dense)[np.argsort(size[dense])]
    jumps = np.flatnonzero(size[order][1:] > _GAP * size[order][:-1]) + 1
    order = order if len(jumps) else np.arange(len(size))
    variance = np.ones(len(size))
    for columns in np.split(order, jumps):
        variance[columns] = _pooled_variance(sums[:, columns])
    return _Columns(axis, variance, order, np.r_[0, jumps])


def _own(axis: int, sums: Array, entries: Array | None) -> _Columns:
    """A column's spread is what varies from sample to sample, and not from place to place."""
    count = sums[_COUNT].clip(1)
    variance, resolution = _squared_deviations(sums) / count, 1e-12 * sums[_SQUARES] / count
    if entries is not None and entries[_COUNT].max(initial=0) >= _ENOUGH:
        within = _by_column(_squared_deviations(entries)[None], axis)[0] / count
        variance = np.where(within > resolution, within, variance)
    known = (variance > resolution) & (sums[_NONZERO] >= np.minimum(_ENOUGH, count))
    if known.sum() > 3:
        variance[known] = _shrunk(variance[known], float(np.median(count[known])))
    usual = float(np.median(variance[known])) if known.any() else _pooled_variance(sums)
    variance = np.where(known, variance, np.maximum(variance, usual))
    step = -(-len(variance) // _MOST_SETS)
    return _Columns(axis, variance, np.arange(len(variance)), np.arange(0, len(variance), step))


def _shrunk(variances: Array, count: float) -> Array:
    """Variances from few values, drawn together as far as chance explains their differences."""
    logs = np.log(variances)
    pull = _pull(logs, float(special.polygamma(1, max(count - 1, 1) / 2)))
    found: Array = np.exp(logs + pull * (logs.mean() - logs))
    return found


def _steadied(errors: Array, counts: Array) -> Array:
    """Each sample's errors by column, drawn towards their mean in the same way."""
    totals = errors.sum(axis=0)
    if len(errors) < 2 or not (totals > 0).all():
        return errors
    noise = float(np.mean(len(errors) * errors.var(axis=0, ddof=1) / np.square(totals)))
    pull = _pull(np.log(totals / counts.sum(axis=0)), noise)
    mean = errors.sum(axis=1, keepdims=True) / counts.sum(axis=1, keepdims=True).clip(1)
    found: Array = errors + pull * (mean * counts - errors)
    return found


def _pull(values: Array, noise: float) -> float:
    """The James-Stein weight of the common mean, for values that each have this variance.

    Without it, the worst column of a few samples would be the one that had the worst luck.
    """
    return float(np.clip(noise * (len(values) - 3) / (len(values) * values.var() + 1e-300), 0, 1))
