"""A batch, with what the original and a result make of it."""

from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np

from onnxshrink.data.samples import Batch
from onnxshrink.runtime.session import as_array
from onnxshrink.utils.arrays import Array, Feed


class Broken(Exception):
    """The result's output cannot be compared with the original's. The message says why."""


@dataclass(frozen=True)
class Pair:
    batch: Batch
    expected: dict[str, Any]  #: The original's outputs, by name.
    actual: dict[str, Any]  #: The result's outputs.
    first: int = 0  #: The number of the batch's first sample, among all that are judged.

    def arrays(self, name: str) -> tuple[Array, Array]:
        """One output of both models, with samples along axis 0."""
        old, new = as_array(self.expected[name]), as_array(self.actual[name])
        if old.shape != new.shape:
            raise Broken("its shape changes")
        if old.dtype.kind == "f" and (np.isfinite(old) != np.isfinite(new)).any():
            raise Broken("it is not finite")
        rows = row_count(self.batch.feed)
        return samples_first(old, rows), samples_first(new, rows)

    def real(self, shape: tuple[int, ...]) -> Array:
        """True at the entries of an array of this shape that are no padding, ready to broadcast."""
        mask = self.batch.mask
        if mask is None or len(shape) < 2 or len(mask) != shape[0]:
            return np.ones((1,) * len(shape), bool)
        if len(shape) == 3 and self.cached_tokens(shape[1]):
            mask = mask[:, -shape[1] :]
        if mask.shape[1] != shape[1] or len(shape) == 2:
            return np.ones((1,) * len(shape), bool)
        return mask.reshape(*mask.shape, *(1,) * (len(shape) - 2))

    def cached_tokens(self, length: int) -> bool:
        """Whether the mask also covers tokens in a KV cache, ahead of ``length`` new ones."""
        mask, feed = self.batch.mask, self.batch.feed
        if mask is None or mask.shape[1] <= length:
            return False
        return any(a.shape == (len(mask), length) for a in feed.values())

    def tensors(self) -> Iterator[tuple[str, Array, Array]]:
        """Each output as arrays, as the models give it."""
        for name, expected in self.expected.items():
            yield name, as_array(expected), as_array(self.actual[name])


def numbered(batches: Iterable[tuple[Batch, dict[str, Any], dict[str, Any]]]) -> Iterator[Pair]:
    """Batches with both models' outputs, as pairs whose samples are numbered through."""
    first = 0
    for batch, expected, actual in batches:
        yield Pair(batch, expected, actual, first)
        first += row_count(batch.feed)


def row_count(feed: Feed) -> int:
    """The samples in a feed: the commonest size of its inputs' first axes."""
    sizes = Counter(len(array) for array in feed.values() if array.ndim)
    return sizes.most_common(1)[0][0] if sizes else 1


def samples_first(output: Array, rows: int) -> Array:
    """An output with its batch axis first. Without such an axis, it counts as one sample."""
    if rows in output.shape[:2]:
        return output if len(output) == rows else output.swapaxes(0, 1)
    if output.ndim > 1 and rows > 1 and len(output) % rows == 0:  # Batch and tokens are merged.
        return output.reshape(rows, -1, *output.shape[1:])
    return output[None]
