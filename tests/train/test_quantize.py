"""Straight-through gradients."""

import ml_dtypes
import numpy as np
import onnx
import onnx_ir as ir
import pytest

pytest.importorskip("torch")

import torch

from onnxshrink.train.bridge import from_torch, to_torch
from onnxshrink.train.module import GraphModule
from tests.train.models import TOKENS, assert_agrees, build, floats

PAIR = "q = QuantizeLinear(x, s, z) moved = Transpose(q) y = DequantizeLinear(moved, s, z)"


def pair(x, zero):
    proto, feed = build(PAIR, {"x": floats(*x)}, s=0.5, z=zero)
    model = ir.from_proto(proto)
    model.graph.initializers["s"].meta["trainable"] = True
    return GraphModule(model), torch.from_numpy(feed["x"]).requires_grad_()


def test_gradient_crosses_a_pair_and_stops_at_saturation():
    module, x = pair([-9, -4.1, 0.3, 3.6, 9], np.zeros((), ml_dtypes.int4))
    y = module(x)
    assert y.tolist() == [-4, -4, 0.5, 3.5, 3.5]
    y.sum().backward()
    assert x.grad.tolist() == [0, 1, 1, 1, 0]


@pytest.mark.parametrize(("x", "slope"), [(0.3, 1 - 0.6), (-100, -10), (500, 245)])
def test_a_scale_learns_the_rounding_error_or_the_bound(x, slope):
    module, x = pair([x], np.uint8(10))
    module(x).sum().backward()
    # The parameter is the scale's logarithm, which adds a factor of the scale.
    assert module.weights["s"].parameter.grad.item() == pytest.approx(0.5 * slope)


def test_a_scale_starts_exact_and_stays_positive():
    module, _ = pair([1], np.uint8(0))

    def written():
        return onnx.numpy_helper.to_array(from_torch(module).graph.initializer[0])

    assert written() == 0.5
    with torch.no_grad():
        module.weights["s"].parameter -= 1e4
    assert written() > 0


@pytest.mark.parametrize(
    "middle",
    [
        "q = QuantizeLinear(a, s, z) b = DequantizeLinear(q, s, z)",
        "q, t, o = DynamicQuantizeLinear(a) b = DequantizeLinear(q, t, o)",
        """q, t, o = DynamicQuantizeLinear(a)
        codes = Constant <value = int8[4, 1] {3, -7, 1, 50}> ()
        p = MatMulInteger(q, codes, o) f = Cast <to = 1> (p) b = Mul(f, t)""",
    ],
)
def test_a_quantized_layer_agrees_and_trains(middle):
    body = f"""wq = QuantizeLinear <axis = 1> (w, ws, wz)
        wd = DequantizeLinear <axis = 1> (wq, ws, wz)
        a = MatMul(x, wd) {middle} y = Identity(b)"""
    static = {"s": 0.02, "z": np.uint8(128)} if ", s, z" in middle else {}
    scales = floats(0.02, 0.03, 0.04, 0.05)
    model, feed = build(body, TOKENS, w=(4, 4), ws=scales, wz=np.zeros(4, np.int8), **static)
    module = to_torch(model)
    assert list(module.weights) == ["w"]
    assert_agrees(module, model, feed)
    with torch.no_grad():
        assert_agrees(module, model, feed)
    module(torch.from_numpy(feed["x"])).sum().backward()
    assert module.weights["w"].parameter.grad.all()
