"""The integer LSTM against the float one."""

import numpy as np
import onnx
import onnx_ir as ir
import pytest

from onnxshrink.graph.edit import Editor, content, remove_unused
from onnxshrink.lowering import lstm_kernel
from tests.helpers import error, kernels
from tests.recurrent_nets import VARIANTS, recurrent


def lowered(proto, per_row, zero):
    model = ir.from_proto(proto)
    editor, node, weights = Editor(model), model.graph[0], []
    for value in node.inputs[1:3]:
        weight = content(value)
        scale = np.abs(weight).max(axis=(0, 2) if per_row else None) / np.float32(63)
        codes = (np.rint(weight / scale.reshape(-1, 1)) + zero.reshape(-1, 1)).astype(zero.dtype)
        parts = (codes, np.asarray(scale), np.asarray(zero))
        weights.append([editor.constant(model.graph, part, "q") for part in parts])
    assert lstm_kernel.refusal(node) is None
    lstm_kernel.emit(editor, node, weights)
    remove_unused(model)
    return ir.to_proto(model)


@pytest.mark.parametrize("variant", VARIANTS)
@pytest.mark.parametrize("per_row", [True, False])
@pytest.mark.parametrize("zero", [np.int8(0), np.uint8(128)])
def test_it_follows_the_float_lstm(variant, per_row, zero):
    model, feed = recurrent(**VARIANTS[variant])
    result = lowered(model, per_row, zero)
    onnx.checker.check_model(result, full_check=True)
    assert kernels(result) == {"DynamicQuantizeLSTM": 1}
    assert 0 < error(model, result, feed(0)) < 0.04


def test_zero_points_that_the_kernel_would_refuse_in_every_run():
    with pytest.raises(ValueError, match="zero point per row"):
        lowered(recurrent()[0], True, np.arange(128, dtype=np.uint8))


def test_refusals():
    def why(**options):
        return lstm_kernel.refusal(ir.from_proto(recurrent(**options)[0]).graph[0])

    assert "GRU" in why(op="GRU")
    assert "batch-first" in why(layout=1)
    node = ir.from_proto(recurrent()[0]).graph[0]
    node.inputs[0].dtype = ir.DataType.FLOAT16
    assert "float16" in lstm_kernel.refusal(node)
