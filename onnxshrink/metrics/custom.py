"""The user's own score, of which higher is better."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import Any, TypeAlias

import numpy as np

from onnxshrink.data.functions import user_function
from onnxshrink.data.signature import LABELS
from onnxshrink.errors import UsageError
from onnxshrink.metrics.base import BROKEN, Metric, Pair, Score, jackknife

#: Takes the outputs by name, and the inputs and labels by name, of all judged samples.
ScoreFunction: TypeAlias = Callable[[dict[str, Any], dict[str, Any]], float]
_CONTRACT = "take (outputs, data), two dicts of arrays, and return a number"


class Custom(Metric):
    unit = "of the score"
    default_limit = None

    def __init__(self, function: ScoreFunction) -> None:
        self._function = function
        self.name = getattr(function, "__name__", "custom")

    @classmethod
    def from_file(cls, spec: str) -> Custom:
        """Load ``FILE.py:FUNC``."""
        file, _, name = spec.rpartition(":")
        with user_function(Path(file), name, _CONTRACT, UsageError) as function:
            return cls(function)

    def judge(self, pairs: Iterable[Pair]) -> Score:
        batches, expected, actual = zip(*pairs, strict=True)
        data = [b.feed if b.labels is None else {**b.feed, LABELS: b.labels} for b in batches]

        def scores(chosen: Sequence[int]) -> list[float]:
            return [
                self._score(_join(side, chosen), _join(data, chosen)) for side in (expected, actual)
            ]

        before, after = scores(range(len(data)))
        if not math.isfinite(before):
            raise UsageError(f"The metric {self.name} gives {before} for the original model.")
        if not math.isfinite(after):
            return BROKEN
        error = jackknife(len(data), lambda chosen: float(np.diff(scores(chosen))[0]))
        return Score(before - after, error, before=before, after=after)

    def _score(self, outputs: dict[str, Any], data: dict[str, Any]) -> float:
        try:
            return float(self._function(outputs, data))
        except Exception as error:
            raise UsageError(
                f"The metric {self.name} failed: {error!r}. It must {_CONTRACT}. If it reads "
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
