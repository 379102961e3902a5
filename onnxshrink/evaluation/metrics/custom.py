"""The user's own score, of which higher is better."""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from onnxshrink.data.functions import user_function
from onnxshrink.data.signature import LABELS
from onnxshrink.evaluation.evidence import Evidence
from onnxshrink.evaluation.metrics.base import Metric
from onnxshrink.evaluation.pairs import Broken, Pair
from onnxshrink.utils.errors import UsageError

#: Takes the outputs by name, and the inputs and labels by name, of all judged samples.
type ScoreFunction = Callable[[dict[str, Any], dict[str, Any]], float]
_CONTRACT = "take (outputs, data), two dicts of arrays, and return a number"
_PARTS = 32  # The jackknife leaves out one of this many parts of the samples at a time.


def load_function(spec: str) -> ScoreFunction:
    """Load ``FILE.py:FUNC``."""
    file, _, name = spec.rpartition(":")
    with user_function(Path(file), name, _CONTRACT, UsageError) as function:
        return function


@dataclass(frozen=True, kw_only=True)
class Custom(Metric):
    """The score is of all samples together, so the losses are a jackknife's pseudo-values."""

    name = "custom"
    unit = "of the score"
    default_limit = None
    joins = False

    function: ScoreFunction
    names: tuple[str, ...]  #: The names of all outputs.

    @property
    def outputs(self) -> tuple[str, ...]:
        return self.names

    @property
    def title(self) -> str:
        return getattr(self.function, "__name__", self.name)

    def extract(self, pair: Pair) -> Any:
        feed, labels, _ = pair.batch
        return feed if labels is None else {**feed, LABELS: labels}, pair.expected, pair.actual

    def evidence(self, parts: Sequence[Any]) -> Iterator[Evidence]:
        data, expected, actual = zip(*parts, strict=True)

        def scores(chosen: Sequence[int]) -> list[float]:
            given = _join(data, chosen)
            return [self._score(_join(side, chosen), given) for side in (expected, actual)]

        before, after = scores(range(len(data)))
        if not math.isfinite(before):
            raise UsageError(f"The metric {self.title} gives {before} for the original model.")
        if not math.isfinite(after):
            raise Broken(f"the metric gives {after}")
        count, influence = min(len(data), _PARTS), np.zeros(1)
        if count > 1:
            rests = ([i for i in range(len(data)) if i % count != part] for part in range(count))
            drops = np.array([old - new for old, new in map(scores, rests)])
            influence = np.nan_to_num((count - 1) * (drops.mean() - drops), posinf=0, neginf=0)
        losses = before - after + influence
        yield Evidence(np.arange(len(losses)), losses, before=before, after=after, changes=())

    def _score(self, outputs: dict[str, Any], data: dict[str, Any]) -> float:
        try:
            return float(self.function(outputs, data))
        except Exception as error:
            raise UsageError(
                f"The metric {self.title} failed: {error!r}. It must {_CONTRACT}. If it reads "
                "labels, all samples need them."
            ) from error


def _join(batches: Sequence[dict[str, Any]], chosen: Sequence[int]) -> dict[str, Any]:
    """Each name's arrays joined along axis 0 or, where their shapes differ, as a list."""
    joined = {}
    for name in batches[0]:
        alike = all(isinstance(batch[name], np.ndarray) for batch in batches) and (
            len({batch[name].shape[1:] for batch in batches}) == 1
        )
        parts = [batches[index][name] for index in chosen]
        joined[name] = np.concatenate(list(map(np.atleast_1d, parts))) if alike else parts
    return joined
