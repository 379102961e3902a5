"""LSTMs that take torch's own kernel, against onnxruntime and against the loop."""

import pytest

pytest.importorskip("torch")

import onnx_ir as ir
import torch

from onnxshrink.train.bridge import to_torch
from onnxshrink.train.ops import bind
from tests.recurrent_nets import recurrent
from tests.train.models import assert_agrees


@pytest.mark.parametrize("direction", ["forward", "reverse", "bidirectional"])
@pytest.mark.parametrize("full", [False, True])
def test_agrees_with_onnxruntime(direction, full):
    model, feed = recurrent(direction=direction, bias=full, state=full, outputs=(0, 1, 2))
    assert_agrees(to_torch(model), model, feed(0))


@pytest.mark.parametrize(("direction", "count"), [("reverse", 1), ("bidirectional", 2)])
@pytest.mark.parametrize("layout", [0, 1])
def test_outputs_and_gradients_equal_those_of_the_loop(direction, count, layout):
    torch.manual_seed(0)
    shapes = (5, 3, 7), (count, 16, 7), (count, 16, 4), (count, 32), *[(count, 3, 4)] * 2
    given = [torch.randn(shape, requires_grad=True) for shape in shapes]

    def results(**options):
        x, h, c = (given[index].transpose(0, layout) for index in (0, 4, 5))
        node = ir.node("LSTM", [], {"direction": direction, "layout": layout, **options})
        outputs = bind(node, {"": 14})([x, *given[1:4], None, h, c], x.device)
        return outputs, torch.autograd.grad(sum(y.sin().sum() for y in outputs), given)

    torch.testing.assert_close(results(), results(clip=1e9), atol=1e-4, rtol=1e-4)
