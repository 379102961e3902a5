"""What every task has: test feeds, a model's predictions for them, and two measures of those."""

from abc import ABC, abstractmethod
from functools import cached_property
from typing import ClassVar, NamedTuple

import numpy as np
import onnxruntime as ort

from benchmarks.samples import single_feeds, spread_by_size, without_padding
from models.workload import Arrays, Workload, load_inputs, shuffled


class Column(NamedTuple):
    title: str
    template: str = "{:.2f}"


class Task(ABC):
    score_column: ClassVar[Column]
    closeness_column: ClassVar[Column]
    #: How many test samples are timed. A model that stops early on some needs many.
    timed_samples: ClassVar[int] = 256

    def __init__(self, workload: Workload) -> None:
        self.workload = workload

    @cached_property
    def truth(self) -> Arrays:
        return load_inputs(self.workload.truth)

    def feeds(self) -> list[Arrays]:
        """The test samples, one to a feed.

        Samples run alone: under dynamic quantization, those of one batch affect each other.
        """
        return [without_padding(feed) for feed in single_feeds(load_inputs(self.workload.test))]

    def timed_feeds(self, batch: int) -> list[Arrays]:
        """Test samples from all over the data. A batch of texts is as long as its longest."""
        if batch == 1:
            return spread_by_size(self.feeds(), self.timed_samples)
        inputs = load_inputs(self.workload.test)
        rows = shuffled(len(next(iter(inputs.values()))))[: self.timed_samples]
        return [
            without_padding({name: array[some] for name, array in inputs.items()})
            for some in np.split(rows, len(rows) // batch)
        ]

    @abstractmethod
    def predict(self, session: ort.InferenceSession) -> np.ndarray:
        """A model's answers to all the test samples."""

    @abstractmethod
    def score(self, predictions: np.ndarray) -> float:
        """The task's own measure, in points out of 100."""

    @abstractmethod
    def closeness(self, predictions: np.ndarray, original: np.ndarray) -> float:
        """How well the predictions agree with the original model's."""
