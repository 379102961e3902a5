"""Blocks from which graphs are generated. Each takes and gives ``WIDTH`` channels."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np
import onnx
import onnx_ir as ir

from onnxshrink.graph.edit import CONTRIB, Editor
from onnxshrink.utils.arrays import Array, Feed

WIDTH = 12
IMAGE, SEQUENCE = ("batch", WIDTH, 6, 6), ("batch", "tokens", WIDTH)
END = np.iinfo(np.int64).max


class Net:
    """A graph under construction, with the input ``x``. Lists and numbers become constants."""

    def __init__(self, shape: Sequence[int | str], seed: int = 0, opset: int = 23) -> None:
        self.x = ir.val("x", ir.DataType.FLOAT, ir.Shape(shape))
        imports = {"": opset, CONTRIB: 1}
        self.graph = ir.Graph([self.x], [], nodes=[], opset_imports=imports, name="net")
        self.model = ir.Model(self.graph, ir_version=10)
        self.editor, self.rng = Editor(self.model), np.random.default_rng(seed)

    def node(self, op: str, *inputs: Any, outputs: int = 1, name: str = "", **rest: Any) -> ir.Node:
        domain, _, op = op.rpartition(".")
        values = [x if x is None or isinstance(x, ir.Value) else self.constant(x) for x in inputs]
        name = self.editor.fresh(name or op)
        node = ir.node(op, values, rest, domain=domain, num_outputs=outputs, name=name)
        for value in node.outputs:
            value.name = self.editor.fresh("v")
        self.graph.append(node)
        return node

    def op(self, op: str, *inputs: Any, **attributes: Any) -> ir.Value:
        return self.node(op, *inputs, **attributes).outputs[0]

    def constant(self, item: Any) -> ir.Value:
        array = np.asarray(item)
        array = array.astype(np.float32) if array.dtype == np.float64 else array
        return self.editor.constant(self.graph, array, "w")

    def random(self, *shape: int, fan_in: int = 4) -> Array:
        return self.rng.normal(0, fan_in**-0.5, shape)

    def dense(self, x: ir.Value, inputs: int, outputs: int, name: str = "") -> ir.Value:
        product = self.op("MatMul", x, self.random(inputs, outputs, fan_in=inputs), name=name)
        return self.op("Add", product, self.random(outputs))

    def conv(self, x: ir.Value, inputs: int, outputs: int, k: int = 1, group: int = 1) -> ir.Value:
        weight = self.random(outputs, inputs // group, k, k, fan_in=inputs // group * k * k)
        return self.op("Conv", x, weight, self.random(outputs), group=group, pads=[k // 2] * 4)

    def size(self, x: ir.Value, axis: int) -> ir.Value:
        return self.op("Gather", self.op("Shape", x), [axis])

    def reshape(self, x: ir.Value, *parts: Any) -> ir.Value:
        return self.op("Reshape", x, self.op("Concat", *parts, axis=0))

    def swap(self, x: ir.Value) -> ir.Value:
        return self.op("Transpose", x, perm=[0, 2, 1, 3])

    def finish(self, *outputs: ir.Value) -> ir.Model:
        for value in outputs:
            value.type = ir.TensorType(ir.DataType.FLOAT)
        self.graph.outputs.extend(outputs)
        model = ir.from_proto(onnx.shape_inference.infer_shapes(ir.to_proto(self.model)))
        for value in model.graph.outputs:
            value.shape = self.x.shape if value.shape is None else value.shape
        return model


def feed_for(model: ir.Model, batch: int = 1, tokens: int = 4, seed: int = 1) -> Feed:
    sizes = {"batch": batch, "tokens": tokens}
    shape = [sizes.get(str(dim), dim) for dim in model.graph.inputs[0].shape or ()]
    return {"x": np.random.default_rng(seed).normal(size=shape).astype(np.float32)}


def batch_norm(n: Net, x: ir.Value) -> ir.Value:
    y = n.op("BatchNormalization", n.conv(x, WIDTH, 8, 3), *n.random(3, 8), n.random(8) ** 2 + 0.5)
    y = n.op("MaxPool", n.op("PRelu", y, n.random(8, 1, 1)), kernel_shape=[3, 3], pads=[1] * 4)
    return n.conv(y, 8, WIDTH, 3)


def residual(n: Net, x: ir.Value) -> ir.Value:
    return n.op("Add", x, n.conv(n.op("Relu", n.conv(x, WIDTH, 8, 3)), 8, WIDTH))


def dense_concat(n: Net, x: ir.Value) -> ir.Value:
    grown = n.conv(x, WIDTH, 5)
    return n.conv(n.op("Concat", grown, x, n.op("Relu", grown), axis=1), WIDTH + 10, WIDTH, 3)


def split(n: Net, x: ir.Value) -> ir.Value:
    a, b = n.node("Split", n.conv(x, WIDTH, 12), axis=1, num_outputs=2, outputs=2).outputs
    return n.conv(n.op("Concat", n.conv(b, 6, 4, 3), a, axis=1), 10, WIDTH)


def grouped(n: Net, x: ir.Value, group: int, outputs: int) -> ir.Value:
    return n.conv(n.op("Relu", n.conv(n.conv(x, WIDTH, 8), 8, outputs, 3, group)), outputs, WIDTH)


def squeeze_excite(n: Net, x: ir.Value) -> ir.Value:
    y = n.conv(x, WIDTH, 8)
    gate = n.dense(n.op("Relu", n.dense(n.op("ReduceMean", y, [2, 3], keepdims=0), 8, 5)), 5, 8)
    gate = n.op("Reshape", n.op("Sigmoid", gate), [-1, 8, 1, 1])
    return n.conv(n.op("Mul", y, n.op("Expand", gate, n.op("Shape", y))), 8, WIDTH)


def flatten(n: Net, x: ir.Value) -> ir.Value:
    y = n.op("Flatten", n.op("AveragePool", n.conv(x, WIDTH, 5), kernel_shape=[4, 4]))
    y = n.op("Gemm", y, n.random(4 * 36, 45, fan_in=45), n.random(4 * 36), transB=1)
    return n.conv(n.op("Reshape", y, [-1, 4, 6, 6]), 4, WIDTH)


def upsample(n: Net, x: ir.Value) -> ir.Value:
    y = n.op("ConvTranspose", n.conv(x, WIDTH, 6), n.random(6, 4, 2, 2), n.random(8), group=2)
    y = n.op("Pad", y, [0, 0, 1, 1, 0, 0, 0, 0])
    sizes = n.op("Concat", n.op("Shape", y, end=2), [6, 6], axis=0)
    return n.conv(n.op("Resize", y, None, None, sizes), 8, WIDTH)


def group_norm(n: Net, x: ir.Value, fused: bool) -> ir.Value:
    y = n.conv(x, WIDTH, 8)
    if fused:
        return n.conv(n.op("GroupNormalization", y, *n.random(2, 8), num_groups=4), 8, WIDTH)
    normal = n.op("InstanceNormalization", n.op("Reshape", y, [0, 4, -1]), *n.random(2, 4))
    return n.conv(n.op("Reshape", normal, n.op("Shape", y)), 8, WIDTH)


def channels_last(n: Net, x: ir.Value) -> ir.Value:
    y = n.dense(n.op("Transpose", n.conv(x, WIDTH, 7), perm=[0, 2, 3, 1]), 7, WIDTH)
    return n.op("Transpose", y, perm=[0, 3, 1, 2])


def gated(n: Net, x: ir.Value) -> ir.Value:
    y = n.op("Mul", n.op("Gelu", n.dense(x, WIDTH, 9)), n.dense(x, WIDTH, 9))
    return n.op("Add", x, n.op("MatMul", y, n.op("Transpose", n.random(WIDTH, 9))))


def gated_slices(n: Net, x: ir.Value) -> ir.Value:
    y = n.dense(x, WIDTH, 14)
    gate = n.op("Sigmoid", n.op("Slice", y, [-7], [END], [-1]))
    return n.dense(n.op("Mul", n.op("Slice", y, [0], [7], [2]), gate), 7, WIDTH)


def _attend(n: Net, q: ir.Value, k: ir.Value, v: ir.Value, heads: int) -> ir.Value:
    scores = n.op("MatMul", q, n.op("Transpose", k, perm=[0, 1, 3, 2]))
    scores = n.op("Add", scores, n.random(heads, 1, 1))
    y = n.swap(n.op("MatMul", n.op("Softmax", scores), v))
    return n.dense(n.reshape(y, n.size(y, 0), n.size(y, 1), [4 * heads]), 4 * heads, WIDTH)


def _heads(n: Net, x: ir.Value, heads: int, spelled: bool = True) -> ir.Value:
    y = n.dense(x, WIDTH, 4 * heads)
    return n.swap(n.reshape(y, n.size(y, 0), n.size(y, 1), [heads if spelled else -1], [4]))


def attention(n: Net, x: ir.Value) -> ir.Value:
    return n.op("Add", x, _attend(n, *(_heads(n, x, 3) for _ in "qkv"), 3))


def attention_one_query(n: Net, x: ir.Value) -> ir.Value:
    query = _heads(n, n.op("Slice", x, [0], [1], [1]), 3, spelled=False)
    return n.op("Add", x, _attend(n, query, _heads(n, x, 3), _heads(n, x, 3), 3))


def attention_folded(n: Net, x: ir.Value) -> ir.Value:
    """Heads are folded into the batch and back, by sizes read from the tensor or multiplied."""
    q, k, v = (_heads(n, x, 3, spelled=False) for _ in "qkv")
    shape = n.op("Shape", k)
    k = n.reshape(k, [-1], n.op("Slice", shape, [2], [END]))
    k = n.reshape(k, n.op("Slice", shape, [0], [2]), [-1, 4])
    v = n.reshape(v, n.op("Mul", n.size(x, 0), 3), [-1, 4])
    return _attend(n, q, k, n.reshape(v, n.size(x, 0), [3, -1, 4]), 3)


def attention_packed(n: Net, x: ir.Value) -> ir.Value:
    packed = n.op("Reshape", n.dense(x, WIDTH, 24), [0, 0, 3, 2, 4])
    packed = n.op("Transpose", packed, perm=[2, 0, 3, 1, 4])
    return _attend(n, *(n.op("Gather", packed, index) for index in range(3)), 2)


def attention_grouped(n: Net, x: ir.Value) -> ir.Value:
    """Three key heads for six queries, with rotary positions and repeats written out."""

    def rotate(y: ir.Value) -> ir.Value:
        low, high = (n.op("Slice", y, [start], [start + 2], [3]) for start in (0, 2))
        turned = n.op("Concat", n.op("Neg", high), low, axis=-1)
        angles = n.op("Unsqueeze", n.op("Slice", first, [0], [4], [2]), [1])
        return n.op("Add", n.op("Mul", y, n.op("Cos", angles)), n.op("Mul", turned, n.random(4)))

    def repeat(y: ir.Value) -> ir.Value:
        shape = n.op("Concat", n.size(x, 0), [3, 2], n.size(x, 1), [4], axis=0)
        y = n.op("Expand", n.op("Unsqueeze", y, [2]), n.op("Abs", shape))
        return n.reshape(y, n.size(x, 0), [6, -1, 4])

    first, (q, k, v) = n.x, (_heads(n, x, heads) for heads in (6, 3, 3))
    return _attend(n, rotate(q), repeat(rotate(k)), repeat(v), 6)


def fused_standard(n: Net, x: ir.Value, keys: int) -> ir.Value:
    q, k, v = (n.dense(x, WIDTH, width) for width in (24, 4 * keys, 2 * keys))
    y = n.op("Attention", q, k, v, q_num_heads=6, kv_num_heads=keys, is_causal=1)
    return n.dense(y, 12, WIDTH)


def fused_split_heads(n: Net, x: ir.Value) -> ir.Value:
    y = n.swap(n.op("Attention", *(_heads(n, x, heads) for heads in (4, 2, 2))))
    return n.dense(n.op("Reshape", y, [0, 0, 16]), 16, WIDTH)


def fused_multi_head(n: Net, x: ir.Value) -> ir.Value:
    parts = (n.dense(x, WIDTH, 12) for _ in "qkv")
    y = n.op(f"{CONTRIB}.MultiHeadAttention", *parts, n.random(36), num_heads=3)
    return n.dense(y, 12, WIDTH)


def fused_projecting(n: Net, x: ir.Value) -> ir.Value:
    weights = n.random(WIDTH, 30, fan_in=WIDTH), n.random(30)
    y = n.op(f"{CONTRIB}.Attention", x, *weights, num_heads=3, qkv_hidden_sizes=[12, 12, 6])
    return n.dense(y, 6, WIDTH)


def fused_grouped(n: Net, x: ir.Value, packed: bool) -> ir.Value:
    widths = (80, None, None) if packed else (48, 16, 16)
    parts = [width and n.dense(x, WIDTH, width) for width in widths]
    total = n.op("Cast", n.size(x, 1), to=ir.DataType.INT32)
    last = n.op("Expand", n.op("Sub", total, np.int32(1)), n.size(x, 0))
    inputs = (*parts, None, None, last, total)
    y = n.op(f"{CONTRIB}.GroupQueryAttention", *inputs, num_heads=6, kv_num_heads=2, outputs=3)
    return n.dense(y, 48, WIDTH)


def recurrent(n: Net, x: ir.Value, op: str, gates: int) -> ir.Value:
    weights = n.random(2, gates * 5, 7), n.random(2, gates * 5, 5), n.random(2, 2 * gates * 5)
    zeros = n.op("ConstantOfShape", n.op("Concat", [2], n.size(x, 0), [5], axis=0))
    steps = n.op("Transpose", n.dense(x, WIDTH, 7), perm=[1, 0, 2])
    y = n.op(op, steps, *weights, None, zeros, hidden_size=5, direction="bidirectional")
    y = n.op("Reshape", n.op("Transpose", y, perm=[2, 0, 1, 3]), [0, 0, -1])
    return n.dense(y, 10, WIDTH)


Block = Callable[[Net, ir.Value], ir.Value]

#: Each block, and the sizes of the groups that it offers between a model's input and output.
IMAGE_BLOCKS: dict[str, tuple[Block, list[int]]] = {
    "batch norm": (batch_norm, [8]),
    "residual": (residual, [8]),
    "concat": (dense_concat, [5]),
    "split": (split, [4, 6, 6]),
    "depthwise": (partial(grouped, group=8, outputs=16), [8]),
    "many groups": (partial(grouped, group=4, outputs=12), [4]),
    "few groups": (partial(grouped, group=2, outputs=6), [3, 4]),
    "squeeze-excite": (squeeze_excite, [5, 8]),
    "flatten": (flatten, [4, 5]),
    "upsample": (upsample, [3, 4]),
    "group norm": (partial(group_norm, fused=True), [4]),
    "group norm written out": (partial(group_norm, fused=False), [4]),
    "channels last": (channels_last, [7]),
}
SEQUENCE_BLOCKS: dict[str, tuple[Block, list[int]]] = {
    "gated": (gated, [9]),
    "gated slices": (gated_slices, [7]),
    "attention": (attention, [3]),
    "one query": (attention_one_query, [3]),
    "folded heads": (attention_folded, [3]),
    "packed projections": (attention_packed, [2]),
    "grouped queries": (attention_grouped, [3]),
    "Attention": (partial(fused_standard, keys=3), [3]),
    "Attention, one key": (partial(fused_standard, keys=1), [6]),
    "Attention, split heads": (fused_split_heads, [2]),
    "MultiHeadAttention": (fused_multi_head, [3]),
    "projecting Attention": (fused_projecting, [3]),
    "GroupQueryAttention": (partial(fused_grouped, packed=False), [2]),
    "GroupQueryAttention, packed": (partial(fused_grouped, packed=True), [2]),
    "LSTM": (partial(recurrent, op="LSTM", gates=4), [5, 7]),
    "GRU": (partial(recurrent, op="GRU", gates=3), [5, 7]),
    "RNN": (partial(recurrent, op="RNN", gates=1), [5, 7]),
}
BLOCKS = IMAGE_BLOCKS | SEQUENCE_BLOCKS


def chain(names: Sequence[str], seed: int = 0) -> ir.Model:
    net = Net(IMAGE if names[0] in IMAGE_BLOCKS else SEQUENCE, seed)
    y = net.x
    for name in names:
        y = net.op("Tanh", BLOCKS[name][0](net, y))
    return net.finish(y)
