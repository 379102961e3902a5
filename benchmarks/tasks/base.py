"""What every task has: test feeds, a model's predictions for them, and two measures of those."""

from abc import ABC, abstractmethod
from functools import cached_property
from typing import ClassVar, NamedTuple

import numpy as np
import onnxruntime as ort

from benchmarks.samples import single_feeds, without_padding
from models.workload import Arrays, Workload, load_inputs


class Column(NamedTuple):
    title: str
    template: str = "{:.2f}"


class Task(ABC):
    score_column: ClassVar[Column]
    closeness_column: ClassVar[Column]
    #: Whether text is run with its padding, and not at its own length.
    padded: ClassVar[bool] = False
    #: How many test feeds are timed. With `None`, batches of calibration samples are timed instead.
    timed_feeds: ClassVar[int | None] = 32

    def __init__(self, workload: Workload) -> None:
        self.workload = workload

    @cached_property
    def truth(self) -> Arrays:
        return load_inputs(self.workload.truth)

    def feeds(self) -> list[Arrays]:
        """The test samples, one to a feed.

        Samples run alone: under dynamic quantization, those of one batch affect each other.
        """
        feeds = single_feeds(load_inputs(self.workload.test))
        return feeds if self.padded else [without_padding(feed) for feed in feeds]

    @abstractmethod
    def predict(self, session: ort.InferenceSession) -> np.ndarray:
        """A model's answers to all the test samples."""

    @abstractmethod
    def score(self, predictions: np.ndarray) -> float:
        """The task's own measure, in points out of 100."""

    @abstractmethod
    def closeness(self, predictions: np.ndarray, original: np.ndarray) -> float:
        """How well the predictions agree with the original model's."""
