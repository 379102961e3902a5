"""A float16 model that computes in float32 keeps its interface, size and results."""

import numpy as np
import onnx
import pytest

from onnxshrink.graph.protos import serialize
from onnxshrink.graph.widen import widen
from onnxshrink.io.models import load_model
from tests.helpers import error, integer_kernels, interface, shrink
from tests.stacks import parsed

RNG = np.random.default_rng(0)
FEEDS = {"x": RNG.standard_normal((64, 256)).astype(np.float16)}
WEIGHTS = {
    "w": (RNG.standard_normal((256, 256)) / 16).astype(np.float16),
    "b": RNG.standard_normal(256).astype(np.float16),
    "on": np.array(True),
}
BODIES = {
    "plain": "p = MatMul(x, w) y = Add(p, b) z = Relu(y)",
    "casts and fills": """
        p = MatMul(x, w) wide = Cast<to=1>(p) t = Tanh(wide) y = Cast<to=10>(t) size = Shape(y)
        ones = ConstantOfShape<value=float16[1] {15360}>(size) z = Add(y, ones)
    """,
    "branches": """
        y = If(on) <then_branch = t () => (float16[n,256] p) { p = MatMul(x, w) },
                    else_branch = e () => (float16[n,256] q) { q = Add(x, b) }>
        z = Neg(y)
    """,
}


def half_model(body):
    return parsed("(float16[n,256] x) => (float16[n,256] y, float16[n,256] z)", body, WEIGHTS)


@pytest.mark.parametrize("body", BODIES.values(), ids=BODIES)
def test_only_the_rounding_changes(body):
    given = half_model(body)
    original = load_model(given)
    before, model = serialize(original), original.clone()
    assert widen(model)
    result = serialize(model)
    onnx.checker.check_model(result, full_check=True)
    assert serialize(original) == before
    assert interface(result) == interface(given)
    assert result.ByteSize() < 1.02 * given.ByteSize()
    assert error(given, result, FEEDS) < 2e-3
    (product,) = (node for node in model.graph.all_nodes() if node.op_type == "MatMul")
    assert {value.dtype.numpy() for value in product.inputs} == {np.dtype(np.float32)}


@pytest.mark.parametrize("passes", ["quant", "quant:mode=static"])
def test_quant_gives_a_float16_model_integer_kernels(passes):
    given = half_model(BODIES["plain"])
    result = shrink(given, passes, FEEDS).model
    assert integer_kernels(result) == 1
    assert interface(result) == interface(given)
    assert error(given, result, FEEDS) < 0.05


def test_an_operator_of_another_domain_keeps_its_types():
    model = load_model(half_model("y = MatMul(x, w) z = com.microsoft.Gelu(y)"))
    assert not widen(model)
