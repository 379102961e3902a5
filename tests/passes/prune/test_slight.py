import numpy as np

import onnxshrink
from tests.cases import Builder
from tests.helpers import error


def test_a_search_does_not_spend_its_budget_on_a_cut_that_nobody_would_notice():
    """Nearly all of the work is in a last layer, whose sides cannot shrink."""
    b = Builder(0)
    x = b.input(64)
    side = b.dense(b.op("Relu", b.dense(x, 64, 32)), 32, 64)
    x = b.op("Add", x, b.op("Mul", side, b.const(np.array(0.01))))
    b.dense(x, 64, 8192, "y")
    model, feeds = b.finish(y=("N", 8192))
    assert error(model, onnxshrink.optimize(model, "prune", data=feeds).model, feeds) < 1e-5
    assert error(model, onnxshrink.optimize(model, "prune:keep=0.5", data=feeds).model, feeds) > 0
