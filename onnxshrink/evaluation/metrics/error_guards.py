"""Further readings of an output of values, in which a small error of the whole can be ruinous."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from onnxshrink.evaluation.evidence import Scale
from onnxshrink.evaluation.metrics.error import Error
from onnxshrink.evaluation.observation import Observation, Output
from onnxshrink.evaluation.pairs import Pair, row_count, samples_first
from onnxshrink.utils.arrays import Array

_RESIDUAL_SLACK, _LOGARITHM_SLACK = 5.0, 2.0
_SKEWED = 30.0  # The ratio of the 95th percentile to the 5th, from which sizes differ too much.


@dataclass(frozen=True, kw_only=True)
class Residual(Error):
    """An output that is nearly an input, as from an autoencoder, a denoiser or a simulator.

    What users want of it is the difference.
    """

    input: str

    @property
    def inputs(self) -> tuple[str, ...]:
        return (self.input,)

    @property
    def scale(self) -> Scale:
        return super().scale._replace(name="change from the input")

    def values(self, pair: Pair) -> tuple[Array, Array]:
        (old, new), feed = super().values(pair), pair.batch.feed
        given = np.nan_to_num(samples_first(feed[self.input], row_count(feed)))
        return (old - given, new - given) if given.shape == old.shape else (old, new)


@dataclass(frozen=True)
class Logarithm(Error):
    """Positive values of very different sizes, as prices are. The large ones set the spread."""

    least: float = 0.0

    @property
    def scale(self) -> Scale:
        return super().scale._replace(name="logarithm")

    def values(self, pair: Pair) -> tuple[Array, Array]:
        old, new = (np.log(each.clip(0) + self.least) for each in super().values(pair))
        return old, new


def guards_of_values(output: Output, seen: Observation) -> Iterator[Error]:
    for name, array in seen.batches[0].feed.items():
        feeds = (batch.feed for batch in seen.batches)
        given = [samples_first(feed[name], row_count(feed)) for feed in feeds]
        if array.dtype.kind == "f" and [x.shape for x in given] == [x.shape for x in output.values]:
            changes = [(y - x).ravel() for x, y in zip(given, output.values, strict=True)]
            with np.errstate(all="ignore"):
                spread = np.concatenate(changes).std(dtype=np.float64)
            if 0 < _RESIDUAL_SLACK * spread < output.flat.std(dtype=np.float64):
                yield Residual(output.name, pooled=True, slack=_RESIDUAL_SLACK, input=name)
    if output.flat.size and output.flat.min() > 0 and output.flat.max() > 1:
        low, high = np.percentile(output.flat, [5, 95])
        if high > _SKEWED * low and output.flat.mean() > 2 * np.median(output.flat):
            yield Logarithm(output.name, slack=_LOGARITHM_SLACK, least=float(low))
