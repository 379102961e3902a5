"""Ways in which a ruined model could slip past the gate."""

import numpy as np
import pytest
from onnx import TensorProto

import onnxshrink
from tests.cases import CASES, SAMPLES, Builder
from tests.helpers import error, run, shrink
from tests.kinds import info

RUIN = "svd:rank=2"


def rejected(model, data=None, **options):
    with pytest.raises(onnxshrink.BudgetError) as caught:
        onnxshrink.optimize(model, RUIN, data=data, **options)
    return caught.value.result


def masked_tokens(name, real, length="T", mixing=True):
    """Per-token outputs, zero at padding. The first sample has no padding."""
    b = Builder(0)
    x = b.feed("x", b.noise(SAMPLES, 8, 128, scale=1.0), ("N", length, 128))
    tokens = np.arange(8) < np.r_[8, b.rng.integers(2, 8, SAMPLES - 1)][:, None]
    mask = b.feed(name, tokens == real, ("N", length))
    shown = b.op("Unsqueeze", mask if real else b.op("Not", mask), b.ints(2))
    x = b.op("Where", shown, x, b.const(0.0))
    if mixing:
        x = b.op("Add", x, b.op("ReduceSum", x, b.ints(1)))
    b.op("Where", shown, b.matmul(x, 128, 128), b.const(0.0), out="y")
    return *b.finish(y=("N", length, 128)), tokens


@pytest.mark.parametrize("mixing", [True, False])
@pytest.mark.parametrize("length", ["T", 8])
@pytest.mark.parametrize(("name", "real"), [("attention_mask", True), ("padding_mask", False)])
def test_a_mask_of_either_meaning_leaves_the_real_tokens_judged(name, real, length, mixing):
    model, feeds, tokens = masked_tokens(name, real, length, mixing)
    result = rejected(model, feeds, eval_data=feeds)
    before, after = (run(each, feeds)[0][tokens] for each in (model, result.model))
    truth = 100 * np.sqrt(np.mean((before - after) ** 2)) / before.std()
    assert result.report.quality.drop == pytest.approx(truth, rel=1e-3)
    assert rejected(model).report.quality.drop > 50


def test_labels_do_not_leave_other_outputs_unjudged():
    model, feeds = CASES["intermediate_outputs"]()
    labels = run(model, feeds)[0].argmax(axis=1)
    assert rejected(model, {**feeds, "labels": labels}).report.quality.metric == "error"


@pytest.mark.parametrize("labels", [np.arange(64), np.arange(64) * 1000, np.ones((64, 67), int)])
def test_labels_of_another_task_are_no_evidence(labels):
    model, feeds = CASES["odd_sizes"]()
    assert rejected(model, {**feeds, "labels": labels}).report.quality.metric == "error"


@pytest.mark.parametrize("fill", [-1e4, -1e9])
def test_masked_outputs_are_no_spread(fill):
    b = Builder(0)
    legal = b.feed("legal", b.rng.random((SAMPLES, 64)) < 0.5)
    b.op("Where", legal, b.mlp(b.input(128), "scores"), b.const(fill), out="y")
    assert rejected(*b.finish(y=("N", 64))).report.quality.drop > 50


def test_outputs_that_are_nan_vouch_for_nothing():
    b = Builder(0)
    b.mlp(b.op("Log", b.input(128)))
    model, feeds = b.finish(y=("N", 64))
    assert rejected(model).report.quality.drop > 5
    with pytest.raises(onnxshrink.DataError, match="mostly NaN"):
        onnxshrink.optimize(model, RUIN, data=feeds)


def test_a_few_feeds_are_not_cut_along_time():
    b = Builder(0)
    steps = b.op("CumSum", b.input(128, dims=("T", 128)), b.const(0, np.int64))
    b.mlp(steps)
    model, feeds = b.finish(y=("T", 64))
    data = [{"x": part} for part in np.split(feeds["x"], 8)]
    assert shrink(model, "clean", data).report.input_shapes == {"x": [8, 128]}


@pytest.mark.parametrize("batch", ["N", 1])
def test_answers_count_by_the_share_that_changes(batch):
    b = Builder(0)
    scores = b.mlp(b.input(128, dims=(batch, 128)), "scores")
    b.op("ArgMax", scores, axis=1, keepdims=0, out="y")
    model, feeds = b.finish()
    model.graph.output.append(info("y", (batch,), TensorProto.INT64))
    result = shrink(model, "svd:rank=12", feeds, eval_data=feeds)
    changed = np.mean(run(model, feeds)[0] != run(result.model, feeds)[0])
    assert 0 < result.report.quality.drop == pytest.approx(100 * changed)


def test_equalisation_does_not_spoil_weights_with_one_scale():
    b = Builder(0)
    gains = np.geomspace(0.02, 1, 256)
    hidden = b.op("MatMul", b.input(128), b.const(b.matrix(128, 256) * gains))
    b.matmul(b.op("Relu", hidden), 256, 64, "y")
    model, feeds = b.finish(y=("N", 64))
    result = shrink(model, "quant:mode=static:granularity=tensor", feeds)
    assert error(model, result.model, feeds) < 0.04
