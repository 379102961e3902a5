"""Small stacks of layers whose costs and differences are known."""

import numpy as np
import onnx
from onnx import numpy_helper

LAYERS = """
    [first] a = Gemm(x, w1, b1)  b = Relu(a)
    [second] c = MatMul(b, w2)  d = Add(c, b2)  e = Relu(d)
    [third] logits = Gemm(e, w3)
"""
SHAPES = {"w1": (32, 64), "b1": (64,), "w2": (64, 48), "b2": (48,), "w3": (48, 10)}


def parsed(signature, body, weights):
    header = '<ir_version: 9, opset_import: ["": 18, "com.microsoft": 1]>'
    model = onnx.parser.parse_model(f"{header} g {signature} {{{body}}}")
    model.graph.initializer.extend(numpy_helper.from_array(a, n) for n, a in weights.items())
    return model


def stack(body=LAYERS, batch="n", **changes):
    """Three dense layers. Each of ``changes`` is a function of the weight that it is named for."""
    rng = np.random.default_rng(0)
    weights = {name: rng.standard_normal(shape) / 6 for name, shape in SHAPES.items()}
    weights = {n: changes.get(n, np.copy)(a).astype(np.float32) for n, a in weights.items()}
    return parsed(f"(float[{batch},32] x) => (float[{batch},10] logits)", body, weights)


def samples(count=48):
    return {"x": np.random.default_rng(1).standard_normal((count, 32), np.float32)}
