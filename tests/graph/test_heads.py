"""Attention as exporters write it: simplified, turned, and equal to the original at any shape."""

import numpy as np
import pytest

from tests.cases import SAMPLES, Builder
from tests.helpers import error, kernels, op_types, shrink

WIDTH = 32


def attention(key_heads, fill):
    b = Builder(0)
    x = b.input(12, 128, dims=("N", "T", 128))
    keep = b.feed("keep", b.rng.random((SAMPLES, 1, 1, 12)) < 0.7, ("N", 1, 1, "T"))
    b.feeds["keep"][0] = False
    batch, tokens = (b.op("Shape", x, start=axis, end=axis + 1) for axis in range(2))

    def reshape(value, *sizes):
        parts = (size if isinstance(size, str) else b.ints(size) for size in sizes)
        return b.op("Reshape", value, b.op("Concat", *parts, axis=0))

    def heads(count):
        projected = b.op("Add", b.matmul(x, 128, count * WIDTH), b.const(b.noise(count * WIDTH)))
        return b.op("Transpose", reshape(projected, batch, tokens, -1, WIDTH), perm=[0, 2, 1, 3])

    query, key, value = heads(4), heads(key_heads), heads(key_heads)
    key = b.op("Transpose", reshape(key, -1, tokens, WIDTH), perm=[0, 2, 1])
    key = reshape(key, batch, key_heads, WIDTH, tokens)
    scores = b.op("MatMul", b.op("Mul", query, b.const(WIDTH**-0.5)), key)
    chances = b.op("Softmax", b.op("Add", scores, b.op("Where", keep, b.const(0), b.const(fill))))
    chances = b.op("Where", b.op("IsNaN", chances), b.const(0), chances)
    mixed = b.op("Transpose", b.op("MatMul", chances, value), perm=[0, 2, 1, 3])
    b.matmul(reshape(mixed, batch, tokens, 128), 128, 128, "y")
    return b.finish(y=("N", "T", 128))


@pytest.mark.parametrize("key_heads", [4, 1])
@pytest.mark.parametrize("fill", [np.finfo(np.float32).min, -np.inf])
@pytest.mark.parametrize(
    ("passes", "tolerance"),
    [("clean", 1e-5), ("quant:mode=static", 0.05), ("quant:mode=dynamic", 0.05)],
)
def test_heads_are_read_in_place(passes, tolerance, fill, key_heads):
    model, feeds = attention(key_heads, fill)
    result = shrink(model, passes, feeds).model
    for batch, length in ((2, 1), (3, 7), (SAMPLES, 12)):
        part = {"x": feeds["x"][:batch, :length], "keep": feeds["keep"][:batch, ..., :length]}
        assert error(model, result, part) < tolerance
    assert kernels(result)["Transpose"] == 2  # The turn, and joining the heads.
    assert op_types(result)["IsNaN"] == np.isinf(fill)
