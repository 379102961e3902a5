import sys
import time

import numpy as np
import onnx_ir as ir
import pytest

import onnxshrink
from onnxshrink.runtime import timing
from onnxshrink.runtime.timing import latencies
from tests.classifiers import sentences, transformer
from tests.stacks import parsed, samples, stack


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


def timed_feeds(monkeypatch, model, data, **options):
    seen = []

    def latencies(models, feeds, *_):
        seen[:] = feeds
        return [1.0] * len(models)

    monkeypatch.setattr(timing, "latencies", latencies)
    onnxshrink.optimize(model, "clean", data=data, **options)
    return seen


@pytest.mark.parametrize("batch", [1, 8])
def test_text_is_timed_at_its_real_length_and_the_stated_batch(monkeypatch, batch):
    shapes = dict.fromkeys(("input_ids", "attention_mask"), (batch, 12))
    feeds = timed_feeds(monkeypatch, transformer(), sentences(200)[0], input_shapes=shapes)
    masks = [feed["attention_mask"] for feed in feeds]
    assert len(masks) > 2 and all(len(x) == batch and x[:, -1].any() for x in masks)


def test_samples_of_several_shapes_are_all_timed(monkeypatch):
    model = parsed("(float[1,n] x) => (float[1,n] y)", "y = Tanh(x)", {})
    data = [{"x": np.linspace(0, n, 4 + n % 3, dtype=np.float32)[None]} for n in range(1, 100)]
    assert len({x["x"].shape for x in timed_feeds(monkeypatch, model, data)}) > 1
