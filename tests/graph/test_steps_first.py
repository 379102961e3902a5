"""Batch-first recurrent nodes, which only ONNX's own evaluator runs as they are."""

import numpy as np
import onnx
import onnx_ir as ir
import pytest
from onnx.reference import ReferenceEvaluator

from onnxshrink.layers.recurrent import put_steps_first
from tests.helpers import interface, run
from tests.recurrent_nets import recurrent


def converted(proto):
    model = ir.from_proto(proto)
    put_steps_first(model)
    result = ir.to_proto(model)
    onnx.checker.check_model(result, full_check=True)
    assert interface(result) == interface(proto)
    return result


@pytest.mark.parametrize("op", ["LSTM", "GRU"])
def test_they_compute_what_onnx_defines(op):
    proto, feed = recurrent(op, layout=1, outputs=(0,))
    expected = ReferenceEvaluator(proto).run(None, feed(0))
    np.testing.assert_allclose(run(converted(proto), feed(0))[0], expected[0], atol=1e-5)


@pytest.mark.parametrize("outputs", [(0, 1, 2), (1,)])
def test_states_and_lengths_keep_their_meaning(outputs):
    options = {"direction": "bidirectional", "lengths": True, "state": True, "outputs": outputs}
    (usual, feed), (batch_first, _) = (recurrent(layout=each, **options) for each in (0, 1))
    swapped = {name: x if x.ndim == 1 else x.swapaxes(0, 1) for name, x in feed(0).items()}
    for old, new in zip(run(usual, feed(0)), run(converted(batch_first), swapped), strict=True):
        np.testing.assert_allclose(new, np.moveaxis(old, -2, 0), atol=1e-6)
