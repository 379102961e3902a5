from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace

import pytest

from onnxshrink import Report
from onnxshrink.pipeline.advice import advice
from onnxshrink.pipeline.parsing import build_pipeline

KEPT = Report.load(Path(__file__).parent / "report/version1.json")
MISSED = replace(KEPT, quality=replace(KEPT.quality, drop=4.0, passed=False))
JOB = SimpleNamespace(calibration=None, settings=SimpleNamespace(time_limit=900, exclude=()))


@pytest.mark.parametrize(
    ("given", "advised"),
    [
        ("binarize", "binarize,finetune"),
        ("circulant:block=8,quant", "circulant:block=8,finetune,quant"),
        ("svd,finetune,binarize", "svd,finetune,binarize,finetune"),
        ("circulant,binarize", "circulant,binarize,finetune"),
        ("circulant,quant,finetune", None),
        ("svd,quant", None),
    ],
)
def test_a_pass_that_needs_training_gets_the_pipeline_with_it(given, advised):
    message = advice(JOB, build_pipeline(given), MISSED)
    assert "4.00 points" in message
    assert f"--passes {advised} " in message if advised else "--passes" not in message


def test_a_search_that_missed_the_budget():
    message = advice(JOB, build_pipeline("auto"), replace(MISSED, seconds=901))
    assert "no model within the budget" in message and "--time-limit" in message
    assert "--target" not in message


def test_a_search_that_missed_a_target():
    report = replace(KEPT, settings={"target_size": 10_000, "target_speedup": 2})
    message = advice(JOB, build_pipeline("auto"), report)
    assert "65.33 kB, where 10.00 kB" in message and "--target-size" in message
    assert "misses the quality" not in message and "as fast" not in message
