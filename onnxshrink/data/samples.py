"""A set of samples, read in batches."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple, Protocol

import numpy as np

from onnxshrink.data.images.classes import Classes
from onnxshrink.data.padding import Padding
from onnxshrink.utils.arrays import Array, Feed

_SAMPLED = 64  # The share of padding is estimated from this many samples.


class Batch(NamedTuple):
    feed: Feed
    labels: Array | None = None
    mask: Array | None = None  #: ``(batch, tokens)``: True at real tokens, if some are padding.


class Caption(NamedTuple):
    """What a report shows of a sample."""

    name: str
    text: str = ""
    picture: str = ""  #: A JPEG in base 64.


#: Takes the arguments of :meth:`Samples.describe`.
type Captions = Callable[[int, int | None, bool], Caption]


class Records(Protocol):
    def __getitem__(self, index: int, /) -> Batch: ...


@dataclass(frozen=True)
class OnDemand:
    """Records that are made when they are read."""

    make: Callable[[int], Batch]

    def __getitem__(self, index: int) -> Batch:
        return self.make(index)


@dataclass(frozen=True)
class Samples:
    """Some of a set of records. Each record is a complete feed for the model."""

    records: Records
    indices: Sequence[int]
    #: Whether records may be joined along axis 0. If not, a batch is always one record.
    stackable: bool = False
    batch_size: int = 1
    synthetic: bool = False
    padding: Padding | None = None
    #: Inputs that run over padded tokens. Each batch cuts them after its last real token.
    tokens: tuple[str, ...] = ()
    #: The subfolders that images came from. They are no labels until the original confirms them.
    classes: Classes | None = None
    notes: tuple[str, ...] = ()  #: What the report should say about these samples.
    captions: Captions | None = None  #: Without these, a sample has only its number.

    def __len__(self) -> int:
        return len(self.indices)

    @property
    def first(self) -> Batch:
        return self.records[self.indices[0]]

    def describe(self, record: int, row: int | None, picture: bool = False) -> Caption:
        """A sample's caption, counting from 0. ``row`` is None for a record of one sample."""
        if self.captions is not None:
            return self.captions(record, row, picture)
        return Caption(f"sample {record}" if row is None else f"feed {record}, row {row}")

    def pick(self, places: Sequence[int] | Array) -> Samples:
        """The samples at these places, in this order."""
        return replace(self, indices=[self.indices[place] for place in places])

    def head(self, count: int) -> Samples:
        return replace(self, indices=self.indices[:count])

    def batched(self, size: int) -> Samples:
        """The same samples in batches of up to ``size`` records."""
        return replace(self, batch_size=max(size, 1) if self.stackable else 1)

    def _masks(self) -> Iterator[Array]:
        assert self.padding is not None
        return (self.padding.mask(self.records[index].feed) for index in self.indices)

    def fill(self) -> float:
        """About the share of the tokens that trimming leaves."""
        masks = self.head(_SAMPLED)._masks() if self.tokens else ()
        return float(np.mean([_real_length(mask) / mask.shape[1] for mask in masks] or 1))

    def sorted_by_length(self) -> Samples:
        """The samples from shortest to longest, so that trimming batches saves most."""
        if not self.tokens:
            return self
        return self.pick(np.argsort([_real_length(mask) for mask in self._masks()], kind="stable"))

    @property
    def batch_count(self) -> int:
        return -(-len(self) // self.batch_size)

    def batch(self, index: int) -> Batch:
        start = index * self.batch_size
        records = [self.records[i] for i in self.indices[start : start + self.batch_size]]
        feed, labels, _ = records[0]
        if len(records) > 1:
            feed = {name: np.concatenate([r.feed[name] for r in records]) for name in feed}
            known = [record.labels for record in records if record.labels is not None]
            labels = np.concatenate(known) if known else None
        mask = None if self.padding is None else self.padding.mask(feed)
        if self.tokens and mask is not None:
            length = _real_length(mask)
            feed |= {name: np.ascontiguousarray(feed[name][:, :length]) for name in self.tokens}
            if labels is not None and labels.shape[:2] == mask.shape:
                labels = labels[:, :length]
            mask = mask[:, :length]
        return Batch(feed, labels, mask)

    def __iter__(self) -> Iterator[Batch]:
        return (self.batch(index) for index in range(self.batch_count))


def _real_length(mask: Array) -> int:
    return int(np.flatnonzero(mask.any(axis=0)).max(initial=0)) + 1
