"""Each model of ``tests.reported`` through the main pipelines, judged on samples they never saw."""

import pytest

import onnxshrink
from tests import reported
from tests.helpers import declared, error, integer_kernels, kernels, saved_by_onnxruntime, shrink
from tests.reported import REPORTED


@pytest.mark.parametrize("passes", ["clean", "svd,quant", "prune,quant", "auto:train=false"])
@pytest.mark.parametrize("name", REPORTED)
def test_smaller_within_budget_and_with_the_same_interface(name, passes):
    (model, feeds), (_, fresh) = REPORTED[name](0), REPORTED[name](1)
    result = onnxshrink.optimize(model, passes, data=feeds, metric="error")
    assert declared(result.model) == declared(model)
    assert not result.report.passes[0].notes
    assert error(model, result.model, fresh) < (1e-5 if passes == "clean" else 0.05)
    assert result.model.ByteSize() < model.ByteSize() / (0.99 if passes == "clean" else 2.5)


def test_a_quantization_aware_export_keeps_its_own_scales():
    model, feeds = reported.quantization_aware(0)
    result = onnxshrink.optimize(model, data=feeds).model
    assert error(model, result, feeds) == 0 and kernels(result) == kernels(model)
    assert result.ByteSize() < model.ByteSize() / 3.5


@pytest.mark.parametrize("opset", [11, 17])
def test_a_fused_bert_loses_heads_and_bytes(opset):
    model, feeds = reported.fused_bert(0, opset)
    assert shrink(model, "quant", feeds).model.ByteSize() < model.ByteSize() / 3.5
    pruned = shrink(model, "prune:keep=0.5", feeds).report.passes[-1].changed
    assert sum(name.startswith("Attention") for name in pruned) == 3


def test_heads_of_a_keras_attention_can_be_pruned():
    model, feeds = reported.keras_attention(0)
    result = shrink(model, "prune:keep=0.5", feeds)
    assert result.report.after.multiplies < 0.7 * result.report.passes[0].multiplies


@pytest.mark.parametrize("name", ["keras_attention", "shrinking_resize"])
def test_every_layer_reaches_an_integer_kernel(name):
    model, feeds = REPORTED[name](0)
    result = shrink(model, "quant:mode=static", feeds)
    assert integer_kernels(result.model) == result.report.compute_layers > 0
    assert error(model, result.model, feeds) < 0.05


def test_a_model_that_the_runtime_saved_gives_what_the_plain_one_does():
    plain, feeds = reported.small_cnn(0)
    saved, _ = reported.saved_by_the_runtime(0)
    expected, actual = (shrink(model, "quant", feeds).model for model in (plain, saved))
    assert kernels(actual) == kernels(expected) and integer_kernels(actual)


def test_a_model_saved_in_blocks_of_channels_is_stored_smaller():
    plain, feeds = reported.small_cnn(0)
    saved = saved_by_onnxruntime(plain, "ALL")
    result = onnxshrink.optimize(saved, data=feeds).model
    assert error(saved, result, feeds) < 0.05 and result.ByteSize() < saved.ByteSize() / 3.5
