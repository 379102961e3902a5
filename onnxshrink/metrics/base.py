"""What every metric takes and gives."""

from __future__ import annotations

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any, ClassVar, NamedTuple

import numpy as np
from scipy import special

from onnxshrink.arrays import Array
from onnxshrink.data.samples import Batch

_JACKKNIFE_PARTS = 16
_CONFIDENCE = 0.95


class Pair(NamedTuple):
    """One batch, and what the original and the result make of it."""

    batch: Batch
    expected: dict[str, Any]
    actual: dict[str, Any]

    def tensors(self) -> Iterator[tuple[str, Array, Array]]:
        """Each output as arrays. Sequences are laid flat."""
        for name, expected in self.expected.items():
            yield name, as_array(expected), as_array(self.actual[name])


def as_array(output: Any) -> Array:
    """A sequence of maps, as ZipMap gives it, has a row for each map and a column for each key."""
    if isinstance(output, np.ndarray):
        return output
    if isinstance(output, dict):
        return np.array([output[key] for key in sorted(output)])
    if not output:
        return np.zeros(0)
    items = [as_array(item) for item in output]
    if isinstance(output[0], dict) and len({item.shape for item in items}) == 1:
        return np.stack(items)
    return np.concatenate([item.ravel() for item in items])


@dataclass(frozen=True)
class Score:
    """A metric's verdict."""

    drop: float
    uncertainty: float  #: One standard error of ``drop``.
    estimated: bool = False  #: Whether ``drop`` is inferred, for want of labels.
    before: float | None = None  #: The original's own score, where there is one.
    after: float | None = None
    agreement: float | None = None  #: Per cent of top-1 answers that stay the same.
    #: A steadier figure to steer by, where the metric has one.
    guide: float | None = None
    #: By how much an estimate may be too low, even on endless samples.
    doubt: float = 0.0

    @property
    def cautious(self) -> float:
        """The drop that a search should assume."""
        return self.drop + self.uncertainty if self.guide is None else self.guide


BROKEN = Score(math.inf, 0.0)


class Metric(ABC):
    name: str
    unit: ClassVar[str]
    default_limit: ClassVar[float | None]
    #: The drop to this power grows about as the squared error of the outputs does.
    power: ClassVar[float] = 1.0

    @abstractmethod
    def judge(self, pairs: Iterable[Pair]) -> Score: ...


def guided(score: Score, samples: int) -> Score:
    """With a guide that allows for how little a few samples tell of their own spread.

    The standard error is taken at its upper confidence bound. A handful of samples that lacks the
    rare bad one shows both too low a drop and too small a spread.
    """
    freedom = max(samples - 1, 2)  # With one degree of freedom the bound would bar everything.
    factor = math.sqrt(freedom / special.chdtri(freedom, _CONFIDENCE))
    return replace(score, guide=score.drop + factor * score.uncertainty)


def standard_error(values: Array) -> float:
    """Of the mean."""
    return float(values.std(ddof=1) / math.sqrt(len(values))) if len(values) > 1 else 0.0


def jackknife(count: int, statistic: Callable[[Sequence[int]], float]) -> float:
    """The standard error of a statistic of ``count`` batches, given as a function of some."""
    parts = min(count, _JACKKNIFE_PARTS)
    if parts < 2:
        return 0.0
    values = [statistic([i for i in range(count) if i % parts != part]) for part in range(parts)]
    return float(np.std(values) * math.sqrt(parts - 1)) if np.isfinite(values).all() else 0.0


def jackknifed_samples(rows: Sequence[int]) -> int:
    """How many samples stand behind a jackknife over batches of these sizes.

    Batches are few only if the samples are, or if each is one feed whose rows belong together.
    """
    return len(rows) if len(rows) < _JACKKNIFE_PARTS else max(sum(rows), len(rows))
