"""Channel groups: removing units must equal zeroing the weights that read them."""

import numpy as np
import onnx
import onnx_ir as ir
import pytest

from onnxshrink.channels.groups import Channels
from onnxshrink.graph.edit import CONTRIB, assign, content, name_of
from onnxshrink.io.models import tensor_bytes
from onnxshrink.layers.layer import find_layers
from onnxshrink.runtime.session import Session
from onnxshrink.runtime.shapes import observe_shapes
from tests.graph.channels import nets
from tests.graph.channels.nets import WIDTH, Net, feed_for
from tests.helpers import calls


def channels_of(model: ir.Model, batch: int = 1) -> Channels:
    return Channels(model, observe_shapes(model, feed_for(model, batch)), find_layers(model))


def free_sizes(model: ir.Model) -> list[int]:
    return sorted(group.size for group in channels_of(model).groups if not group.blocked)


def assert_removing_is_zeroing(model: ir.Model, seed: int) -> None:
    rng, zeroed, cut = np.random.default_rng(seed), model.clone(), model.clone()
    doomed = {}
    for group in channels_of(zeroed, 1 + seed % 2).groups:
        if not group.blocked:
            doomed[group.name] = rng.permutation(group.size)[: rng.integers(1, group.size)]
            for tap in group.readers:
                weight = content(tap.layer.weight).copy()
                np.moveaxis(weight, tap.axis, 0)[tap.places[doomed[group.name]]] = 0
                assign(tap.layer.weight, weight)
    channels_of(cut, 1 + seed % 2).remove(doomed)
    assert tensor_bytes(cut) < tensor_bytes(model)
    onnx.checker.check_model(ir.to_proto(cut), full_check=True)
    expected, actual = Session(zeroed, 1, as_written=True), Session(cut, 1)
    for batch, tokens in ((1, 1), (3, 5)):
        feed = feed_for(model, batch, tokens)
        for name, wanted in expected.run(feed).items():
            np.testing.assert_allclose(actual.run(feed)[name], wanted, atol=1e-4)


@pytest.mark.parametrize("name", nets.BLOCKS)
def test_each_block(name: str) -> None:
    model = nets.chain([name])
    assert free_sizes(model) == nets.BLOCKS[name][1]
    for seed in range(2):
        assert_removing_is_zeroing(model, seed)


@pytest.mark.parametrize("seed", range(40))
def test_generated_graphs(seed: int) -> None:
    family = list(nets.IMAGE_BLOCKS if seed < 20 else nets.SEQUENCE_BLOCKS)
    names = np.random.default_rng(seed).choice(family, 5).tolist()
    assert_removing_is_zeroing(nets.chain(names, seed), seed)


def test_a_residual_stream_is_one_group() -> None:
    model = nets.chain(["concat", "residual", "residual", "split"])
    (stream,) = (g for g in channels_of(model).groups if g.size == WIDTH and not g.blocked)
    assert (len(stream.writers), len(stream.readers)) == (3, 3)


def test_attributes_of_old_opsets_are_patched() -> None:
    net = Net(nets.SEQUENCE, opset=9)
    a, b = net.node("Split", net.dense(net.x, WIDTH, 12), axis=2, outputs=2).outputs
    b = net.op("Slice", b, starts=[1], ends=[5], axes=[2])
    model = net.finish(net.op("Add", net.dense(a, 6, WIDTH), net.dense(b, 4, WIDTH)))
    assert free_sizes(model) == [4, 6]
    assert_removing_is_zeroing(model, 0)


def test_a_model_that_counts_its_channels_goes_on_counting_the_old_ones() -> None:
    net = Net(nets.SEQUENCE)
    y = net.dense(net.x, WIDTH, 8)
    count = net.op("Cast", net.size(y, 2), to=ir.DataType.FLOAT)
    assert_removing_is_zeroing(net.finish(net.dense(net.op("Div", y, count), 8, WIDTH)), 0)


@pytest.mark.parametrize("fused", ["RotaryEmbedding", f"{CONTRIB}.RotaryEmbedding"])
def test_fused_rotary_positions(fused: str) -> None:
    net = Net(nets.SEQUENCE)
    sizes = net.op("Shape", net.x, end=2)
    places = net.op("Expand", net.op("Range", 0, net.op("Gather", sizes, 1), 1), sizes)
    tables = net.random(8, 2), net.random(8, 2)
    rest = (places, *tables) if fused.startswith(CONTRIB) else (*tables, places)
    q, k = (net.op(fused, net.dense(net.x, WIDTH, 12), *rest, num_heads=3) for _ in "qk")
    y = net.op("Attention", q, k, net.dense(net.x, WIDTH, 12), q_num_heads=3, kv_num_heads=3)
    model = net.finish(net.dense(y, 12, WIDTH))
    assert free_sizes(model) == [3]
    assert_removing_is_zeroing(model, 0)


def test_cached_keys_stay_and_each_loses_queries() -> None:
    net = Net(nets.SEQUENCE)
    q, k, v = (net.dense(net.x, WIDTH, width) for width in (24, 8, 8))
    past = net.op(
        "Expand", net.random(1, 2, 3, 4), net.op("Concat", net.size(net.x, 0), [1, 1, 1], axis=0)
    )
    node = net.node(
        "Attention", q, k, v, None, past, past, q_num_heads=6, kv_num_heads=2, outputs=3
    )
    model = net.finish(net.dense(node.outputs[0], 24, WIDTH), *node.outputs[1:])
    assert free_sizes(model) == [3]
    assert_removing_is_zeroing(model, 0)


def _captured(net: Net, y: ir.Value) -> ir.Value:
    def branch(name: str) -> ir.Graph:
        node = ir.node("Neg", [y], name=name)
        node.outputs[0].name, node.outputs[0].type = name, ir.TensorType(ir.DataType.FLOAT)
        return ir.Graph([], node.outputs, nodes=[node], name=name)

    return net.op("If", True, then_branch=branch("yes"), else_branch=branch("no"))


@pytest.mark.parametrize(
    ("between", "reason"),
    [
        (lambda n, y: n.op("CumSum", y, -1), "read by CumSum"),
        (lambda n, y: n.op("Softmax", y), "mixed by Softmax"),
        (lambda n, y: n.op("Add", y, n.x), "fixed width"),
        (lambda n, y: n.op("Gather", y, np.arange(WIDTH)[::-1], axis=2), "mixed by Gather"),
        (_captured, "read by If"),
    ],
)
def test_what_is_not_understood_blocks_its_group(between: nets.Block, reason: str) -> None:
    net = Net(nets.SEQUENCE)
    model = net.finish(net.dense(between(net, net.dense(net.x, WIDTH, WIDTH)), WIDTH, WIDTH))
    first, last = channels_of(model).groups
    assert reason in str(first.blocked)
    assert last.blocked == "part of the model's output"


def test_layer_norm_is_followed_except_in_a_residual_stream() -> None:
    net = Net(nets.SEQUENCE)
    y = net.op("LayerNormalization", net.dense(net.x, WIDTH, 7), net.random(7), net.random(7))
    y = net.op("LayerNormalization", nets.gated(net, net.dense(y, 7, WIDTH)), net.random(WIDTH))
    groups = channels_of(net.finish(net.dense(y, WIDTH, 3))).groups
    assert [(g.size, g.normalised) for g in groups if not g.blocked] == [(7, True), (9, False)]
    assert "residual stream" in str(groups[1].blocked)


def test_work_is_linear_in_the_graph() -> None:
    def work(nodes: int) -> int:
        net = Net((1, 16))
        y = net.dense(net.x, 16, 16)
        for _ in range(nodes // 6):
            y = net.op("Add", y, net.dense(net.op("Relu", net.dense(y, 16, 16)), 16, 16))
        net.graph.outputs.append(net.dense(y, 16, 16))
        shapes = {name: content(value).shape for name, value in net.graph.initializers.items()}
        shapes |= {name_of(node.outputs[0]): (1, 16) for node in net.graph} | {"x": (1, 16)}
        layers, groups = find_layers(net.model), []
        count = calls(lambda: groups.extend(Channels(net.model, shapes, layers).groups))
        assert sum(not group.blocked for group in groups) == nodes // 6 + 1
        return count

    assert work(3_000) < 12 * work(300)  # Quadratic would be 100 times.
