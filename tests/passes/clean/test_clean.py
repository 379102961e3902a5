import numpy as np
import onnx
import pytest

from tests.cases import CASES, Builder
from tests.helpers import error, op_types, run, shrink, tensors
from tests.kinds import KINDS, info


def cleaned(model, feeds):
    result = shrink(model, "clean", feeds).model
    assert error(model, result, feeds) < 1e-5
    return result


@pytest.mark.parametrize("seed", range(40))
def test_any_chain_of_scales_and_shifts_folds(seed):
    b = Builder(seed)
    conv = seed % 2
    value = b.conv(b.input(8, 5, 5), 8, 16) if conv else b.matmul(b.input(8), 8, 16)
    for op_type in b.rng.choice(["Mul", "Div", "Add", "Sub", "norm"], 4):
        shape = [(), (16, 1, 1) if conv else (16,), (1, 16, 1, 1) if conv else (1, 16)]
        operands = [value, b.const(b.rng.uniform(0.5, 2, shape[b.rng.integers(3)]))]
        if op_type != "Div" and b.rng.integers(2):
            operands.reverse()
        value = b.batch_norm(value, 16) if op_type == "norm" else b.op(op_type, *operands)
    b.op("Relu", value, out="y")
    found = op_types(cleaned(*b.finish(y=None)))
    assert set(found) <= {"Conv", "Gemm", "MatMul", "Relu"} | ({"Add"} if not conv else set())
    assert found["Add"] <= 1


def test_a_scale_along_another_axis_is_left():
    b = Builder(0)
    b.op("Mul", b.conv(b.input(4, 4, 4), 4, 4), b.const([1, 2, 3, 4]), out="y")
    assert op_types(cleaned(*b.finish(y=None)))["Mul"] == 1


def test_a_small_epsilon_is_not_taken_for_zero():
    b = Builder(0)
    x = b.feed("x", np.zeros((8, 4), np.float32))
    b.op("Div", x, b.op("Add", x, b.const(1e-8)), out="y")
    model, feeds = b.finish(y=("N", 4))
    assert not run(cleaned(model, feeds), feeds)[0].any()


def test_gemm_attributes_are_normalised():
    result = cleaned(*KINDS["gemm_transposed_input_and_computed_addend"]())
    gemms = [node for node in result.graph.node if node.op_type == "Gemm"]
    assert len(gemms) == 2
    assert {a.name for node in gemms for a in node.attribute} <= {"transB"}


def test_functions_constants_and_dead_code_go():
    assert op_types(cleaned(*CASES["local_function"]())) == {"MatMul": 2, "Relu": 2}
    model, feeds = CASES["constant_node_weights"]()
    model.graph.node.append(onnx.helper.make_node("Neg", ["x"], ["unread"]))
    assert op_types(cleaned(model, feeds)) == {"Gemm": 2, "Relu": 1}


def test_a_default_that_callers_may_override_stays_an_input():
    b = Builder(0)
    b.op("Mul", b.matmul(b.input(8), 8, 8), b.const(2.0, name="gain"), out="y")
    b.inputs.append(info("gain", ()))
    model, feeds = b.finish(y=("N", 8))
    result = cleaned(model, feeds)
    assert error(model, result, {**feeds, "gain": np.array(5, np.float32)}) < 1e-6
    assert tensors(result)["gain"] == 2


@pytest.mark.parametrize(
    ("passes", "opset"),
    [
        ("clean", 8),
        ("quant:mode=weight-only", 8),
        ("quant:mode=dynamic", 11),
        ("quant:mode=static", 13),
    ],
)
def test_the_opset_rises_only_as_far_as_needed(passes, opset):
    model, feeds = CASES["initializers_as_inputs"]()
    assert [entry.version for entry in shrink(model, passes, feeds).model.opset_import] == [opset]
