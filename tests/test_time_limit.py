"""Every pass ends at the time limit. The clock is made up: each long loop's step takes a second."""

import time

import pytest

import onnxshrink
from tests.helpers import error
from tests.passes.test_auto import DATA, MODEL, NEW
from tests.refusals import refuse_integer_kernels


def run_for(seconds, passes, monkeypatch, **options):
    """The result, and the steps that began after the limit, by their labels."""
    now, late = [0.0], []

    def progress(items, label):
        for item in items:
            late.extend([label] if now[0] > seconds + 1 else [])
            now[0] += 1
            yield item

    monkeypatch.setattr(time, "monotonic", lambda: now[0])
    result = onnxshrink.optimize(
        MODEL, passes, data=DATA, time_limit=seconds, progress=progress, **options
    )
    return result, set(late)


@pytest.mark.parametrize("seconds", [5, 40, 120])
@pytest.mark.parametrize(
    "passes", ["quant", "svd,quant", "prune,quant", "auto:train=false", "svd:rank=96,quant:bits=8"]
)
def test_only_the_last_check_runs_late(monkeypatch, passes, seconds):
    result, late = run_for(seconds, passes, monkeypatch, goal="size")
    assert late <= {"Running the original", "Judging the result"}
    assert error(MODEL, result.model, NEW) < 0.05


@pytest.mark.parametrize("passes", ["inq:train=false", "binarize", "circulant:block=16"])
def test_a_stated_pass_that_runs_out_of_time_says_so(monkeypatch, passes):
    result, late = run_for(1, passes, monkeypatch, max_drop="off")
    assert late <= {"Running the original", "Judging the result"}
    assert "time limit" in result.report.passes[1].notes[-1]


@pytest.mark.parametrize(("passes", "seconds"), [("quant", 40), ("prune,quant", 50)])
def test_quant_out_of_time_still_stores_integers(monkeypatch, passes, seconds):
    result, _ = run_for(seconds, passes, monkeypatch)
    assert "without the samples" in result.report.passes[-1].notes[-1]
    assert result.model.ByteSize() < MODEL.ByteSize() / 3.5


@pytest.mark.parametrize("seconds", [220, 340, 460])
def test_refusals_leave_time_for_a_last_resort(monkeypatch, seconds):
    refuse_integer_kernels(monkeypatch)
    result, _ = run_for(seconds, "prune,quant", monkeypatch)
    assert result.model.ByteSize() < MODEL.ByteSize() / 1.9


def test_where_int8_is_too_coarse_and_time_runs_out_float16_is_in_hand(monkeypatch):
    def progress(items, label):
        if label == "Probing sensitivity":
            monkeypatch.setattr(time, "monotonic", lambda: 1e12)
        return items

    result = onnxshrink.optimize(MODEL, "quant", data=DATA, max_drop=0.2, progress=progress)
    assert result.model.ByteSize() < MODEL.ByteSize() / 1.9
    assert error(MODEL, result.model, NEW) < 0.002
