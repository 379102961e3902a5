"""The quality gate: a result against the original, in onnxruntime, on given samples."""

from __future__ import annotations

from typing import Any

import onnx_ir as ir

from onnxshrink.data.samples import Samples
from onnxshrink.data.spool import Spool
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
        expected, session = self._expected, Session(model)
        return self.metric.judge(
            Pair(current := batch(index), expected[index], session.run(current.feed))
            for index in self._track(indices, label)
        )
