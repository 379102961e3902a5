"""Dropping constant and unread channels: the outputs stay, and only what is provable goes."""

import numpy as np
import onnx
import onnx_ir as ir
import onnxruntime as ort
import pytest

import onnxshrink
from onnxshrink.core.context import Context
from onnxshrink.utils.arrays import Array
from tests.graph.channels.nets import IMAGE, SEQUENCE, WIDTH, Block, Net, feed_for


def cleaned_widths(model: ir.Model) -> list[int]:
    """The output width of each layer after ``clean``, which must change no result."""
    before = ir.to_proto(model)
    after = onnxshrink.optimize(before, "clean", max_drop="off").model
    onnx.checker.check_model(after, full_check=True)
    feed = feed_for(model, 3, 5)
    old, new = (
        ort.InferenceSession(m.SerializeToString()).run(None, feed) for m in (before, after)
    )
    np.testing.assert_allclose(new[0], old[0], atol=1e-5)
    dims = {tensor.name: tensor.dims for tensor in after.graph.initializer}
    layers = (node for node in after.graph.node if node.op_type in ("MatMul", "Conv"))
    return [dims[node.input[1]][node.op_type == "MatMul"] for node in layers]


def masked(net: Net, shape: tuple[int, ...], axis: int, zeros: range) -> Array:
    weight = net.random(*shape, fan_in=16)
    np.moveaxis(weight, axis, 0)[zeros] = 0
    return weight


def hidden_layer(width: int, constant: range, unread: range, between: Block) -> ir.Model:
    net = Net(SEQUENCE)
    y = net.op(
        "Add", net.op("MatMul", net.x, masked(net, (WIDTH, width), 1, constant)), net.random(width)
    )
    return net.finish(net.op("MatMul", between(net, y), masked(net, (width, 3), 0, unread)))


def sigmoid(net: Net, y: ir.Value) -> ir.Value:
    return net.op("Sigmoid", y)


def test_constant_and_unread_nodes_go() -> None:
    assert cleaned_widths(hidden_layer(20, range(4), range(3, 7), sigmoid)) == [13, 3]


def test_an_aligned_width_stays_aligned() -> None:
    assert cleaned_widths(hidden_layer(64, range(20), range(0), sigmoid)) == [48, 3]


def test_one_channel_always_stays() -> None:
    assert cleaned_widths(hidden_layer(5, range(5), range(0), sigmoid)) == [1, 3]


def test_channels_that_a_norm_counts_stay() -> None:
    def norm(net: Net, y: ir.Value) -> ir.Value:
        return net.op("LayerNormalization", y, net.random(20))

    assert cleaned_widths(hidden_layer(20, range(4), range(3, 7), norm)) == [20, 3]


def test_a_channel_that_the_input_scales_is_not_constant() -> None:
    def scaled(net: Net, y: ir.Value) -> ir.Value:
        return net.op("Mul", y, net.op("ReduceMax", net.x, [1, 2]))

    assert cleaned_widths(hidden_layer(20, range(4), range(10, 12), scaled)) == [18, 3]


@pytest.mark.parametrize(("pad", "group", "width"), [(0, 1, 4), (1, 1, 6), (0, 2, 8)])
def test_a_padded_conv_only_gives_up_zeros(pad: int, group: int, width: int) -> None:
    net = Net(IMAGE)
    bias = np.array([-1.0, -1, 1, 2, 1, 1, 1, 1])
    y = net.op("Relu", net.op("Conv", net.x, masked(net, (8, WIDTH, 1, 1), 0, range(4)), bias))
    y = net.op("Conv", y, net.random(2, 8 // group, 3, 3), pads=[pad] * 4, group=group)
    assert cleaned_widths(net.finish(y)) == [width, 2]


def test_a_model_without_zero_slices_is_not_run(monkeypatch: pytest.MonkeyPatch) -> None:
    monkeypatch.delattr(Context, "shapes")
    assert cleaned_widths(hidden_layer(20, range(0), range(0), sigmoid)) == [20, 3]
