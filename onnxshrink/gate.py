"""The quality gate: a result against the original, in onnxruntime, on given samples."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

import numpy as np
import onnx_ir as ir

from onnxshrink.data.padding import without_padding
from onnxshrink.data.samples import Batch, Samples
from onnxshrink.data.spool import Spool
from onnxshrink.errors import DataError
from onnxshrink.metrics.base import Metric, Pair, Score
from onnxshrink.progress import Track
from onnxshrink.runtime.session import Session


class Gate:
    """Judges models on fixed samples. The original runs once, when first needed."""

    def __init__(self, original: ir.Model, metric: Metric, samples: Samples, track: Track) -> None:
        self.metric, self.samples = metric, samples
        self._original, self._track = original, track
        self._expected: Spool[dict[str, Any]] | None = None

    def measure(self, model: ir.Model, label: str) -> Score:
        """Score a lowered model."""
        batch, indices = self.samples.batch, range(self.samples.batch_count)
        if self._expected is None:
            session = Session(self._original)
            runs = self._track(indices, "Running the original")
            self._expected = Spool(session.run(batch(index).feed) for index in runs)
            del session  # Memory may not hold two.
            _check_judgeable(zip(self.samples, self._expected, strict=True))
        expected, session = self._expected, Session(model)
        return self.metric.judge(
            Pair(current := batch(index), expected[index], session.run(current.feed))
            for index in self._track(indices, label)
        )


def _check_judgeable(runs: Iterable[tuple[Batch, dict[str, Any]]]) -> None:
    """Against outputs that are empty or NaN, any result would pass."""
    entries = missing = 0
    for batch, outputs in runs:
        for _, output, _ in Pair(batch, outputs, outputs).tensors():
            output = without_padding(output, batch.mask)
            entries += output.size
            missing += int(np.isnan(output).sum()) if output.dtype.kind == "f" else 0
    if 2 * missing >= entries:
        raise DataError(
            "On these samples the original's outputs are empty or mostly NaN, so no result can be "
            "judged. Give inputs on which the model works, with --data."
        )
