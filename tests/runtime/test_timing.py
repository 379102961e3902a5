import sys
import time

import onnx_ir as ir
import pytest

from onnxshrink.runtime.timing import latencies
from tests.stacks import samples, stack


@pytest.mark.skipif(sys.platform == "win32", reason="its thread clock is too coarse to be used")
def test_time_that_other_processes_take_counts_only_on_several_threads(monkeypatch):
    """Each reading of the wall clock finds that a minute has gone by."""
    minutes = iter(range(0, 10**6, 60))
    monkeypatch.setattr(time, "perf_counter", lambda: next(minutes))
    models = [ir.from_proto(stack())]
    assert latencies(models, [samples()], 1) < [60] == latencies(models, [samples()], 2)


def test_latency_is_the_mean_over_the_feeds(monkeypatch):
    """Each run takes a second for each row."""
    now = [0.0]

    def run(self, names, feed):
        now[0] += len(feed["x"])

    monkeypatch.setattr(time, "perf_counter", lambda: now[0])
    monkeypatch.setattr("onnxruntime.InferenceSession.run", run)
    assert latencies([ir.from_proto(stack())], [samples(n) for n in (1, 2, 9)], 2) == [4]
