"""Layers inside If, Loop and Scan."""

import numpy as np
import onnx
import pytest

import onnxshrink
from tests.helpers import error, run, shrink
from tests.stacks import parsed

RNG = np.random.default_rng(0)
FEEDS = {"x": RNG.standard_normal((100, 128), np.float32)}
SIGNATURE = "(float[n,128] x) => (float[n,128] y)"
STEP = "p = MatMul(h, v) next = Tanh(p) same = Identity(v)"
STATES, RESULTS = "float[128,128] v, float[n,128] h", "float[128,128] same, float[n,128] next"
CARRIED = {
    "loop": f"""last, y = Loop(three, , w, x) <body = b (int64 i, bool go, {STATES})
        => (bool on, {RESULTS}) {{ on = Identity(go) {STEP} }}>""",
    "scan": f"""last, y = Scan(w, x, steps) <num_scan_inputs = 1, body = b ({STATES}, float s)
        => ({RESULTS}) {{ {STEP} }}>""",
}
CARRIED["returned as it came"] = (
    CARRIED["loop"].replace("same = Identity(v)", "").replace("same", "v")
)


def weight(rank=128):
    left, right = RNG.standard_normal((2, 128, rank), np.float32)
    return left @ right.T / np.float32(np.sqrt(128 * rank))


def looping(body):
    return parsed(SIGNATURE, body, {"w": weight(), "three": np.array(3), "steps": np.ones(3, "f")})


@pytest.mark.parametrize("body", CARRIED.values(), ids=CARRIED)
def test_a_weight_that_a_loop_carries_is_a_layer(body):
    model = looping(body)
    assert error(model, shrink(model, "clean").model, FEEDS) < 1e-5
    result = shrink(model, "quant", FEEDS).model
    onnx.checker.check_model(result, full_check=True)
    assert result.ByteSize() < model.ByteSize() / 3
    assert error(model, result, FEEDS) < 0.05


@pytest.mark.parametrize("body", [CARRIED["loop"], CARRIED["scan"]], ids=["loop", "scan"])
def test_a_state_that_changes_stays_a_state(body):
    model = looping(body.replace("Identity(v)", "Neg(v)"))
    assert error(model, shrink(model, "clean").model, FEEDS) < 1e-5


def branching():
    """Positive sums take a layer of low rank. The other branch has no rank to spare."""
    body = """total = ReduceSum<keepdims=0>(x) positive = Greater(total, zero)
        y = If(positive) <then_branch = t () => (float[n,128] a) { [usual] a = MatMul(x, low) },
                          else_branch = e () => (float[n,128] b) { [rare] b = MatMul(x, full) }>"""
    return parsed(SIGNATURE, body, {"low": weight(8), "full": weight(), "zero": np.zeros((), "f")})


@pytest.mark.parametrize("passes", ["svd", "quant", "auto:train=false"])
def test_a_search_spares_the_branch_that_no_sample_takes(passes):
    model, usual, rare = branching(), {"x": np.abs(FEEDS["x"])}, {"x": -np.abs(FEEDS["x"])}
    result = onnxshrink.optimize(model, passes, data=usual, goal="size")
    assert result.report.after.bytes < 0.7 * result.report.before.bytes
    assert error(model, result.model, rare) < 0.02
    assert any("hold 1 of the layers" in note for note in result.report.notes)


def test_no_note_where_both_branches_are_taken():
    result = onnxshrink.optimize(branching(), "quant", data=FEEDS)
    assert not any("branch" in note for note in result.report.notes)
    assert run(result.model, FEEDS)[0].shape == (100, 128)


def test_a_condition_may_come_from_a_function_of_the_model():
    model, usual = branching(), {"x": np.abs(FEEDS["x"])}
    header = '<domain: "own", opset_import: ["": 18]>'
    model.functions.append(
        onnx.parser.parse_function(f"{header} Above (a, b) => (c) {{ c = Greater(a, b) }}")
    )
    model.opset_import.add(domain="own", version=1)
    model.graph.node[1].domain, model.graph.node[1].op_type = "own", "Above"
    result = onnxshrink.optimize(model, "quant", data=usual)
    assert any("hold 1 of the layers" in note for note in result.report.notes)
