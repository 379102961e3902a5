import numpy as np
import onnx
import pytest

import onnxshrink
from onnxshrink.pipeline import manager
from onnxshrink.runtime.session import Session
from tests.cases import CASES, Builder
from tests.helpers import error, integer_kernels, interface, kernels, op_types, run, shrink
from tests.kinds import KINDS
from tests.levels import bell, decoded, product

GRAPHS = CASES | KINDS


def deep(*lead, width=203):
    b = Builder(0)
    x = b.op("Relu", b.matmul(b.input(*lead, 128), 128, width))
    x = b.op("Relu", b.op("Add", b.matmul(x, width, 256), b.const(b.noise(256))))
    b.matmul(x, 256, 4, "y")
    return b.finish(y=("N", *lead, 4))


@pytest.mark.parametrize("scale", ["channel", "none"])
def test_signs_eight_to_a_byte(scale):
    weight = bell()
    result = shrink(product(weight), f"binarize:scale={scale}").model
    size = np.abs(weight).mean(axis=0) if scale == "channel" else 1
    np.testing.assert_allclose(decoded(result, 256), np.sign(weight) * size, rtol=2**-7)
    assert 0 < result.ByteSize() - weight.size / 8 < 1300


def test_small_ends_and_the_models_inputs_are_spared():
    model, feeds = deep()
    first, middle, last = (
        shrink(model, "binarize:activations=true", feeds).report.passes[1].changed.values()
    )
    assert "model's input" in first and "binary inputs" in middle and "8 bits" in last
    asked = shrink(model, "binarize:activations=true:ends=true", feeds).report.passes[1]
    assert "binary inputs" in list(asked.changed.values())[-1]


@pytest.mark.parametrize(("lead", "width"), [((), 203), ((5,), 256)])
def test_xor_and_integer_kernels_agree(lead, width):
    model, feeds = deep(*lead, width=width)
    integer, xor = (
        shrink(model, f"binarize:activations=true:kernel={kernel}", feeds).model
        for kernel in ("integer", "xnor")
    )
    assert integer_kernels(integer) == 1 and op_types(xor)["BitwiseXor"] == 1
    assert {node.domain for node in xor.graph.node} == {""}
    assert error(integer, xor, feeds) < (1e-3 if lead else 0.08)  # Gemm rounds its bias.


def test_inputs_really_have_one_bit():
    model, feeds = deep()
    result = shrink(model, "binarize:activations=true:kernel=integer", feeds).model
    (codes,) = (node.output[0] for node in result.graph.node if node.op_type == "QuantizeLinear")
    result.graph.output.append(onnx.ValueInfoProto(name=codes))
    assert np.unique(run(result, feeds)[-1]).tolist() == [0, 1]


def test_binary_convolutions_run_on_integers():
    model, feeds = KINDS["residual_net"]()
    result = shrink(model, "binarize:activations=true", feeds)
    binary = sum("binary inputs" in what for what in result.report.passes[1].changed.values())
    assert kernels(result.model)["QLinearConv"] >= binary - 1 > 0


@pytest.mark.parametrize("then", ["", ":scale=none", ",quant:mode=static"])
@pytest.mark.parametrize("name", ["residual_net", "mobile_block"])
def test_the_file_computes_what_the_working_model_does(name, then, monkeypatch):
    working, lower = [], manager.lower
    monkeypatch.setattr(manager, "lower", lambda m, *args: working.append(m) or lower(m, *args))
    model, feeds = KINDS[name]()
    (saved,) = run(shrink(model, f"binarize:activations=true{then}", feeds).model, feeds)
    simulated = Session(working[-1], simulate=True).run(feeds)["y"]
    # A sum that lies on a tie may round either way, and then flips bits in its own sample.
    errors = np.abs(saved - simulated).reshape(len(saved), -1).max(axis=1)
    assert np.median(errors) < 1e-4 * saved.std()


def test_a_refusal_names_the_pipeline_that_trains():
    with pytest.raises(onnxshrink.BudgetError, match="binarize,finetune"):
        onnxshrink.optimize(deep()[0], "binarize")


@pytest.mark.parametrize("name", GRAPHS)
def test_every_graph_stays_valid_and_related(name):
    model, feeds = GRAPHS[name]()
    result = shrink(model, "binarize:activations=true:kernel=integer,quant", feeds).model
    onnx.checker.check_model(result, full_check=True)
    assert interface(result) == interface(model)
    assert error(model, result, feeds) < 1
