"""Batches together with what the teacher makes of them, read from disk one at a time."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import lru_cache

import numpy as np
import torch
from torch import Tensor

from onnxshrink.data.samples import Batch, Samples
from onnxshrink.data.spool import Spool
from onnxshrink.train.augment import augmented
from onnxshrink.train.teacher import Teacher, as_tensors
from onnxshrink.train.tensors import to_array
from onnxshrink.utils.arrays import Array, Feed

_CACHE_BYTES = 4 << 30  # The teacher's outputs are cached on disk up to this size.


@dataclass(frozen=True)
class DistillationBatch:
    inputs: dict[str, Tensor]
    targets: dict[str, Tensor]  #: The teacher's values, by name.
    labels: Array | None
    mask: Array | None  #: Which tokens are real.


class DistillationBatches:
    """The batches of ``samples``. The teacher sees each once, and its answers are kept."""

    def __init__(self, samples: Samples, teacher: Teacher, device: torch.device) -> None:
        self.samples, self._teacher, self._device = samples, teacher, device
        self._answers: Spool[Feed] = Spool()
        self._places: dict[int, int] = {}
        self._bytes = 0

    def __len__(self) -> int:
        return self.samples.batch_count

    def __iter__(self) -> Iterator[DistillationBatch]:
        return (self.plain(index) for index in range(len(self)))

    def plain(self, index: int) -> DistillationBatch:
        batch = self.samples.batch(index)
        if index in self._places:
            return self._batch(batch, as_tensors(self._answers[self._places[index]], self._device))
        targets = self._teacher(batch.feed)
        if self._bytes < _CACHE_BYTES:
            self._bytes += sum(target.nbytes for target in targets.values())
            self._places[index] = len(self._answers)
            self._answers.append({name: to_array(target) for name, target in targets.items()})
        return self._batch(batch, targets)

    def augmented(self, index: int, rng: np.random.Generator) -> DistillationBatch:
        """The batch augmented. Its hard labels no longer hold."""
        other = self.samples.batch(int(rng.integers(len(self))))
        feed = augmented(self.samples.batch(index).feed, other.feed, rng)
        return self._batch(Batch(feed), self._teacher(feed))

    def _batch(self, batch: Batch, targets: dict[str, Tensor]) -> DistillationBatch:
        inputs = as_tensors(batch.feed, self._device)
        return DistillationBatch(inputs, targets, batch.labels, batch.mask)


@dataclass(frozen=True)
class BatchSampler:
    """An endless, shuffled series of batches. Each follows from the seed and its number alone."""

    batches: DistillationBatches
    augmented_share: float
    seed: int

    def __getitem__(self, number: int) -> DistillationBatch:
        epoch, place = divmod(number, len(self.batches))
        index = int(_order(len(self.batches), self.seed, epoch)[place])
        rng = np.random.default_rng((self.seed, epoch, place, 1))
        if rng.random() < self.augmented_share:
            return self.batches.augmented(index, rng)
        return self.batches.plain(index)


@lru_cache(maxsize=1)
def _order(count: int, seed: int, epoch: int) -> Array:
    return np.random.default_rng((seed, epoch)).permutation(count)
