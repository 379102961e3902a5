"""Residual branches that must not go, however little they add."""

import numpy as np

import onnxshrink
from tests.cases import Builder
from tests.helpers import run, tensors


def faint_branch(b, source):
    hidden = b.op("Relu", b.op("MatMul", source, b.const(b.matrix(64, 64), name="first")))
    hidden = b.op("Relu", b.matmul(hidden, 64, 128))
    return b.op("MatMul", hidden, b.const(1e-3 * b.matrix(128, 64)))


def test_a_branch_with_an_excluded_layer_stays():
    b = Builder(0)
    x = b.input(64)
    b.op("Neg", b.op("Add", x, faint_branch(b, x)), out="y")
    model, feeds = b.finish(y=("N", 64))
    free, held = (onnxshrink.optimize(model, "prune", data=feeds, exclude=e) for e in ((), "first"))
    assert "first" not in tensors(free.model)
    np.testing.assert_array_equal(tensors(held.model)["first"], tensors(model)["first"])


def test_a_branch_that_may_broadcast_the_skip_stays():
    b = Builder(0)
    skip = b.feed("skip", b.noise(64, 1, 64, scale=1.0))
    x = b.input(1, 64, dims=("N", "T", 64))
    b.op("Add", skip, faint_branch(b, b.op("Add", skip, x)), out="y")
    model, feeds = b.finish(y=("N", "T", 64))
    result = onnxshrink.optimize(model, "prune", data=feeds).model
    assert run(result, {**feeds, "x": feeds["x"].repeat(5, axis=1)})[0].shape == (64, 5, 64)
