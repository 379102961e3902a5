"""The ways in which a model is run to be judged. The plainest is on the samples as they are."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from onnxshrink.data.samples import Batch, Samples
from onnxshrink.evaluation.metrics.base import Metric
from onnxshrink.evaluation.pairs import row_count
from onnxshrink.utils.arrays import Feed

type Run = Callable[[Feed], dict[str, Any]]
type Steps = Callable[[Sequence[int]], Any]  #: Wraps a long loop, to show its progress.


class Step(NamedTuple):
    batch: Batch
    #: The number of the batch's first sample or stream. Those of one number are not independent.
    unit: int
    outputs: dict[str, Any]


@dataclass
class Condition(ABC):
    name: str  #: For the report. Empty for the samples as given.
    metrics: Sequence[Metric]

    #: For inputs that are less real than the samples: the times that the budget may be spent on
    #: them. They are judged by the estimate of each metric itself, without its guards.
    slack = 1.0

    @abstractmethod
    def steps(self, run: Run, track: Steps) -> Iterator[Step]:
        """The runs that are judged, in the same order for every model."""


@dataclass
class OnSamples(Condition):
    samples: Samples

    def steps(self, run: Run, track: Steps) -> Iterator[Step]:
        first = 0
        for index in track(range(self.samples.batch_count)):
            batch = self.samples.batch(index)
            yield Step(batch, first, run(batch.feed))
            first += row_count(batch.feed)


@dataclass
class OnDerivedInputs(OnSamples):
    slack = 2.0
