"""Moving selections of positions up: each graph against its original, at several shapes."""

import math
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import onnx
import onnx_ir as ir
import pytest

import onnxshrink
from onnxshrink.graph.edit import Editor, name_of, required
from onnxshrink.passes.clean.positions import narrow_positions
from onnxshrink.runtime.session import Session
from onnxshrink.runtime.shapes import observe_shapes
from onnxshrink.utils.arrays import Array, Feed
from tests.helpers import calls

END = np.iinfo(np.int64).max
SIZES = [{"b": 1, "s": 1}, {"b": 3, "s": 1}, {"b": 1, "s": 5}, {"b": 4, "s": 4}, {"b": 3, "s": 8}]
LONG = [sizes for sizes in SIZES if sizes["s"] > 3]


class Net:
    """A graph under construction, with the input ``x``. Lists and ints become int64 constants."""

    def __init__(self, shape: Sequence[int | str] = ("b", "s", 8), opset: int = 18) -> None:
        self.graph = ir.Graph([], [], nodes=[], opset_imports={"": opset}, name="net")
        self.model = ir.Model(self.graph, ir_version=10)
        self.editor, self.random = Editor(self.model), np.random.default_rng(0)
        self.x = self.input("x", shape)

    def input(self, name: str, shape: Sequence[int | str]) -> ir.Value:
        self.graph.inputs.append(ir.val(name, ir.DataType.FLOAT, ir.Shape(shape)))
        return self.graph.inputs[-1]

    def op(self, op_type: str, *inputs: Any, name: str = "", **attributes: Any) -> ir.Value:
        values = [item if isinstance(item, ir.Value) else self._constant(item) for item in inputs]
        node = ir.node(op_type, values, attributes, name=self.editor.fresh(name or op_type))
        node.outputs[0].name = self.editor.fresh("v")
        self.graph.append(node)
        return node.outputs[0]

    def _constant(self, item: Any) -> ir.Value:
        array = np.asarray(item)
        array = array.astype(np.float32) if array.dtype == np.float64 else array
        return self.editor.constant(self.graph, array, "k")

    def weight(self, *shape: int) -> Array:
        return self.random.normal(0, 0.4, shape)

    def dense(self, x: ir.Value, name: str = "dense") -> ir.Value:
        return self.op("Add", self.op("MatMul", x, self.weight(8, 8), name=name), self.weight(8))

    def token(self, x: ir.Value, index: int = 0, axis: int = 1) -> ir.Value:
        return self.op("Gather", x, index, axis=axis)

    def size(self, x: ir.Value, axis: int) -> ir.Value:
        return self.op("Gather", self.op("Shape", x), [axis])

    def reshape(self, x: ir.Value, *parts: Any) -> ir.Value:
        return self.op("Reshape", x, self.op("Concat", *parts, axis=0))

    def gelu(self, x: ir.Value) -> ir.Value:
        gate = self.op("Add", self.op("Erf", self.op("Div", x, math.sqrt(2))), 1.0)
        return self.op("Mul", self.op("Mul", x, gate), 0.5)

    def norm(self, x: ir.Value) -> ir.Value:
        centred = self.op("Sub", x, self.op("ReduceMean", x, [-1]))
        variance = self.op("ReduceMean", self.op("Pow", centred, 2.0), [-1])
        unit = self.op("Div", centred, self.op("Sqrt", self.op("Add", variance, 1e-5)))
        return self.op("Add", self.op("Mul", unit, self.weight(8)), self.weight(8))

    def block(self, x: ir.Value, mask: ir.Value | None = None) -> ir.Value:
        def heads(name: str, perm: list[int]) -> ir.Value:
            split = self.reshape(self.dense(x, name), self.size(x, 0), self.size(x, 1), [-1, 4])
            return self.op("Transpose", split, perm=perm)

        scores = self.op("MatMul", heads("query", [0, 2, 1, 3]), heads("key", [0, 2, 3, 1]))
        weights = self.op("Softmax", self.op("Add", scores, mask) if mask else scores)
        mixed = self.op("MatMul", weights, heads("value", [0, 2, 1, 3]))
        mixed = self.op("Transpose", mixed, perm=[0, 2, 1, 3])
        merged = self.reshape(mixed, self.size(mixed, 0), self.size(mixed, 1), [-1])
        x = self.norm(self.op("Add", x, self.dense(merged, "out")))
        y = self.op("Add", x, self.dense(self.gelu(self.dense(x, "up")), "down"))
        return self.op("LayerNormalization", y, self.weight(8), self.weight(8))

    def finish(self, *outputs: ir.Value) -> ir.Model:
        self.graph.outputs.extend(outputs)
        return ir.from_proto(onnx.shape_inference.infer_shapes(ir.to_proto(self.model)))


def feeds(model: ir.Model, sizes: Sequence[dict[str, int]]) -> Iterator[Feed]:
    random = np.random.default_rng(1)
    for size in sizes:
        yield {
            name_of(value): random.normal(
                size=[dim if isinstance(dim, int) else size[str(dim)] for dim in value.shape or ()]
            ).astype(np.float32)
            for value in model.graph.inputs
        }


def narrowed(model: ir.Model, sizes: Sequence[dict[str, int]] = SIZES) -> set[str]:
    """Rewrite a copy, check it against the model, and name the nodes whose results shrank."""
    result = ir.from_proto(ir.to_proto(model))
    narrow_positions(result)
    onnx.shape_inference.infer_shapes(ir.to_proto(result), strict_mode=True)
    original, rewritten = Session(model, as_written=True), Session(result)
    for feed in feeds(model, sizes):
        found = rewritten.run(feed)
        for name, expected in original.run(feed).items():
            np.testing.assert_allclose(found[name], expected, rtol=1e-3, atol=1e-4, strict=True)
    before, after = volumes(model, feed), volumes(result, feed)
    assert all(after[name] <= before[name] for name in before.keys() & after.keys())
    shrunk = {name for name in before.keys() & after.keys() if after[name] < before[name]}
    settled = str(result.graph)
    narrow_positions(result)
    assert str(result.graph) == settled
    assert shrunk or [n.name for n in result.graph] == [n.name for n in model.graph]
    return shrunk


def volumes(model: ir.Model, feed: Feed) -> dict[str, int]:
    shapes = observe_shapes(model, feed)
    return {name_of(node): math.prod(shapes[name_of(node.outputs[0])]) for node in model.graph}


def attention_mask(net: Net, kind: str) -> ir.Value | None:
    if kind == "none":
        return None
    length = net.size(net.x, 1)
    if kind == "causal":
        steps = net.op("Range", 0, net.op("Squeeze", length), 1)
        keep = net.op("GreaterOrEqual", net.op("Unsqueeze", steps, [1]), steps)
    else:
        keep = net.op("Unsqueeze", net.op("Greater", net.input("mask", ("b", "s")), 0.0), [1, 2])
    if kind == "expanded":
        shape = net.op("Concat", net.size(net.x, 0), [-1], length, length, axis=0)
        keep = net.op("Expand", keep, net.op("Where", net.op("Equal", shape, -1), 1, shape))
    return net.op("Where", keep, 0.0, -1e30)


@pytest.mark.parametrize("index", [0, -1, 2])
@pytest.mark.parametrize("kind", ["none", "padding", "expanded", "causal"])
def test_last_block_computes_one_token(kind: str, index: int) -> None:
    net = Net()
    mask = attention_mask(net, kind)
    model = net.finish(net.token(net.block(net.block(net.x, mask), mask), index))
    shrunk = narrowed(model, LONG if index == 2 else SIZES)
    assert {"query_1", "Softmax_1", "out_1", "up_1", "down_1"} <= shrunk
    assert not {"key_1", "value_1", "down"} & shrunk


@pytest.mark.parametrize("bounds", [(0, 1), (-1, END), (0, 3), (-2, END), (2, 4), (-3, -1)])
def test_slices_move_even_where_they_come_out_short_or_empty(bounds: tuple[int, int]) -> None:
    net = Net()
    y = net.block(net.x, attention_mask(net, "causal"))
    assert "query" in narrowed(net.finish(net.op("Slice", y, bounds[:1], bounds[1:], [1])))


def test_clean_moves_selections() -> None:
    net = Net()
    model = net.finish(net.token(net.block(net.x)))
    result = onnxshrink.optimize(ir.to_proto(model), passes="clean").model
    assert volumes(ir.from_proto(result), next(feeds(model, SIZES[-1:])))["down"] == 3 * 8


def test_written_out_patterns_read_one_tensor() -> None:
    """onnxruntime fuses GELU and LayerNormalization only if their branches share their input."""
    net = Net()
    model = net.finish(net.token(net.dense(net.op("Add", net.gelu(net.x), net.norm(net.x)))))
    narrow_positions(model)
    assert [node.op_type for node in model.graph.inputs[0].consumers()] == ["Slice"]


def test_position_embeddings_do_not_hide_the_length() -> None:
    net = Net()
    table = net.op("Slice", net.weight(1, 16, 8), [0], net.size(net.x, 1), [1])
    y = net.dense(net.op("Add", net.x, table))
    y = net.reshape(y, net.size(net.x, 0), net.size(net.x, 1), [-1, 4])
    assert "dense" in narrowed(net.finish(net.token(y)))


def test_static_shapes_and_a_shared_target() -> None:
    net = Net((2, 6, 8))
    y = net.op("Reshape", net.op("Add", net.dense(net.x), net.weight(6, 8)), [2, 6, 2, 4])
    other = net.op("Reshape", net.x, required(net.graph[-1], 1))
    assert "dense" in narrowed(net.finish(net.token(y, 5), other), SIZES[:1])


def test_reshape_that_moves_the_axis() -> None:
    net = Net(("b", 2, "s", 8))
    y = net.reshape(net.dense(net.x), [-1], net.size(net.x, 2), [8])
    assert "dense" in narrowed(net.finish(net.token(y, -1)))


@pytest.mark.parametrize("opset", [10, 13])
@pytest.mark.parametrize("index", [0, [0]])
def test_gather_keeps_its_rank(opset: int, index: Any) -> None:
    net = Net(opset=opset)
    assert "dense" in narrowed(net.finish(net.token(net.dense(net.x), index)))


def test_rows_of_gemm() -> None:
    net = Net(("s", 8))
    y = net.op("Gemm", net.x, net.weight(8, 8), net.x)
    assert "Gemm" in narrowed(net.finish(net.token(y, -1, axis=0)))


def test_equal_selections_move_together() -> None:
    net = Net()
    y = net.dense(net.x)
    assert "dense" in narrowed(net.finish(*(net.op("Slice", y, [0], [1], [1]) for _ in "ab")))


@pytest.mark.parametrize(("index", "moves"), [(0, True), (-1, True), (2, False)])
def test_operand_that_may_be_broadcast(index: int, moves: bool) -> None:
    net = Net()
    y = net.op("Add", net.dense(net.x), net.input("other", ("b", "t", 8)))
    sizes = [{"b": 2, "s": s, "t": t} for s, t in [(1, 4), (4, 1), (4, 4)]]
    assert bool(narrowed(net.finish(net.token(y, index)), sizes)) == moves


@pytest.mark.parametrize(
    ("op_type", "inputs", "attributes", "opset"),
    [
        ("Softmax", [], {"axis": 1}, 18),
        ("Softmax", [], {"axis": 0}, 11),
        ("LayerNormalization", [np.ones((4, 8))], {"axis": 1}, 18),
        ("CumSum", [1], {}, 18),
        ("Reshape", [[2, 8, 4]], {}, 18),
        ("Reshape", [[1, 4, 16]], {}, 18),
        ("Relu", [], {}, 9),
    ],
)
def test_stops_at_operator(op_type: str, inputs: Any, attributes: Any, opset: int) -> None:
    net = Net((2, 4, 8), opset)
    y = net.op(op_type, net.dense(net.x), *inputs, **attributes)
    assert not narrowed(net.finish(net.token(y)), SIZES[:1])


@pytest.mark.parametrize("reader", ["position", "shape", "output", "subgraph"])
def test_stops_where_more_is_needed(reader: str) -> None:
    net = Net()
    other = y = net.dense(net.x)
    if reader == "position":
        other = net.token(y, -1)
    elif reader == "shape":
        other = net.op("Shape", y)
    elif reader == "subgraph":
        nodes = {n: ir.node("Neg", [y], outputs=[ir.val(n)]) for n in ("then", "else")}
        branches = {
            f"{name}_branch": ir.Graph([], node.outputs, nodes=[node], name=name)
            for name, node in nodes.items()
        }
        other = net.op("If", True, **branches)
    assert "dense" not in narrowed(net.finish(net.token(net.dense(y, "next")), other))


def test_stops_at_reshape_that_keeps_the_axis_only_on_some_runs() -> None:
    net = Net()
    y = net.reshape(net.dense(net.x), net.size(net.x, 1), net.size(net.x, 0), [8])
    y.shape = ir.Shape(["b", "s", 8])  # As an exporter that traced a square input might claim.
    model = net.finish(net.token(y))
    model.graph.outputs[0].shape = None
    assert not narrowed(model)


def test_stops_at_reshape_that_no_constant_can_describe() -> None:
    net = Net(("s", "b", "t", 8))
    sizes = [net.size(net.x, axis) for axis in range(3)]
    y = net.reshape(net.dense(net.x), sizes[0], sizes[2], sizes[1], [8])
    assert not narrowed(net.finish(net.token(y, axis=0)), [{"s": 2, "b": 3, "t": 4}])


def test_stops_at_columns_of_a_product() -> None:
    net = Net()
    assert not narrowed(net.finish(net.token(net.dense(net.x), axis=2)))


def test_stops_at_rows_of_a_weight() -> None:
    net = Net(("b", 4, 8))
    assert not narrowed(net.finish(net.token(net.op("MatMul", net.weight(6, 4), net.x))))


def test_stops_at_dequantized_operands() -> None:
    net = Net()
    x = net.op("DequantizeLinear", net.op("QuantizeLinear", net.x, 0.1), 0.1)
    assert not narrowed(net.finish(net.token(net.dense(x))))


def test_stays_if_it_would_pass_no_product() -> None:
    net = Net()
    assert not narrowed(net.finish(net.token(net.op("Add", net.x, net.gelu(net.x)))))


@pytest.mark.parametrize("bounds", [(1, END, 1, 1), (0, -1, 1, 1), (0, 4, 1, 2)])
def test_slice_of_many_or_scattered_positions_stays(bounds: tuple[int, ...]) -> None:
    net = Net()
    assert not narrowed(net.finish(net.op("Slice", net.dense(net.x), *([n] for n in bounds))))


def test_computed_index_stays() -> None:
    net = Net()
    last = net.op("Sub", net.size(net.x, 1), 1)
    assert not narrowed(net.finish(net.op("Gather", net.dense(net.x), last, axis=1)))


def random_step(net: Net, y: ir.Value, earlier: ir.Value) -> ir.Value:
    """Some function of ``y``, of the same shape, that may or may not mix positions."""
    axis = int(net.random.integers(3))
    b, s = net.size(earlier, 0), net.size(earlier, 1)
    targets = [(b, s, [2, 4]), (s, b, [8]), ([-1, 8],), (b, [-1, 4]), ([0, 0, -1, 2],)]
    match net.random.integers(8):
        case 0:
            return net.op("Mul", y, net.op("Tanh", earlier))
        case 1:
            return net.op("Softmax", y, axis=axis)
        case 2:
            return net.op("Add", earlier, net.op("ReduceMax", y, [axis]))
        case 3:
            mean = net.op("ReduceMean", earlier, [axis], keepdims=0)
            return net.op("Sub", y, net.op("Unsqueeze", mean, [axis]))
        case 4:
            y = net.op("Softmax", net.op("Transpose", y, perm=[2, 0, 1]), axis=axis)
            return net.op("Transpose", y, perm=[1, 2, 0])
        case 5:
            y = net.reshape(y, *targets[net.random.integers(len(targets))])
            return net.reshape(net.op("Softmax", y, axis=min(axis, 1)), b, s, [-1])
        case 6:
            return net.block(y)
    return net.dense(y)


def test_random_graphs_keep_their_results() -> None:
    moved = 0
    for seed in range(60):
        net = Net()
        net.random = random = np.random.default_rng(seed)
        values = [net.dense(net.x)]
        for _ in range(random.integers(1, 5)):
            values.append(random_step(net, values[-1], values[random.integers(len(values))]))
        start, end = [(0, 1), (-1, END), (0, 2), (1, 3)][random.integers(4)]
        axis = int(random.integers(2))
        if end - start == 2:
            y = net.op("Slice", values[-1], [start], [end], [axis])
        else:
            y = net.token(values[-1], start, axis)
        moved += bool(narrowed(net.finish(y)))
    assert moved >= 20


def test_work_is_linear_in_the_graph() -> None:
    def work(depth: int) -> int:
        net = Net()
        y = net.x
        for _ in range(depth):
            y = net.op("Add", y, net.dense(y))
        net.graph.outputs.append(net.token(y))
        return calls(narrow_positions, net.model)

    assert work(1000) < 12 * work(100)  # Quadratic would be 100 times.
