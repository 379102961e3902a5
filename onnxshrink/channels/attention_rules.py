"""Rules for fused attention. Attention that is written out needs none of its own."""

import numpy as np
import onnx_ir as ir

from onnxshrink.channels.cuts import cut_count
from onnxshrink.channels.layer_rules import dense_outputs
from onnxshrink.channels.tracer import Rule, Tracer, along
from onnxshrink.graph.edit import CONTRIB, describe, operand, required
from onnxshrink.graph.operators import is_used
from onnxshrink.utils.arrays import Array


def _cached(node: ir.Node, *slots: int) -> bool:
    """Whether keys and values come from, or go to, anything but the projections."""
    return any(map(is_used, node.outputs[1:])) or any(operand(node, slot) for slot in slots)


def _by_head(tracer: Tracer, node: ir.Node, slot: int, heads: int) -> Array:
    """The labels of a query, key or value as ``(heads, channels)``."""
    split = len(tracer.shape(required(node, slot))) == 4
    return tracer.line(node, slot, 1 if split else -1).reshape(heads, -1)


def _attend(
    tracer: Tracer, node: ir.Node, parts: list[Array], cached: bool, counts: tuple[str, ...]
) -> Array:
    """Tie the channels of each head, label the output, and return one label per query head.

    A key head is removed with all query heads that share it. Where the key heads must stay, as
    with a KV cache, each of them loses the same number of query heads.
    """
    query, key, value = parts
    heads = query[:, 0].reshape(len(key), -1)
    tracer.tie(query, query[:, :1])
    if cached or len(key) == 1:
        for labels in (key, value):
            tracer.pin(labels, f"keys and values are cached or shared at {describe(node)}")
        tracer.tie(heads, heads[:1])
    else:
        for labels in (heads, key, value):
            tracer.tie(labels, heads[:, :1])
    for name, labels in zip(counts, (query, key), strict=False):
        tracer.cut(cut_count, labels, node, name)
    shape, line = tracer.shape(node.outputs[0]), query[:, 0]
    if len(shape) == 4:
        tracer.give(node.outputs[0], along(line, 1, 4))
    else:
        tracer.give(node.outputs[0], along(line.repeat(shape[-1] // len(line)), -1, 3))
    return along(line, 1, 4)


def standard(tracer: Tracer, node: ir.Node) -> None:
    counts = ("q_num_heads", "kv_num_heads")
    if len(node.outputs) > 3 and node.outputs[3].name:  # That output holds each head's scores.
        return
    parts = []
    for slot in range(3):
        shape = tracer.shape(required(node, slot))
        heads = shape[1] if len(shape) == 4 else node.attributes.get_int(counts[slot > 0], 1)
        parts.append(_by_head(tracer, node, slot, heads))
    tracer.follow(node, 3, _attend(tracer, node, parts, _cached(node, 4, 5), counts))


def multi_head(tracer: Tracer, node: ir.Node) -> None:
    inputs = [operand(node, slot) for slot in range(3)]
    if any(v is None or len(tracer.shape(v)) != 3 for v in inputs) or _cached(node, 6, 7):
        return
    heads = node.attributes.get_int("num_heads", 1)
    parts = [_by_head(tracer, node, slot, heads) for slot in range(3)]
    tracer.follow(node, 3, np.concatenate(parts, axis=None))
    tracer.follow(node, 5, _attend(tracer, node, parts, False, ("num_heads",)))


def grouped_query(tracer: Tracer, node: ir.Node) -> None:
    counts = ("num_heads", "kv_num_heads")
    queries, keys = (node.attributes.get_int(name, 1) for name in counts)
    if operand(node, 1) is None:
        packed = _by_head(tracer, node, 0, queries + 2 * keys)
        parts = np.split(packed, [queries, queries + keys])
    else:
        parts = [_by_head(tracer, node, slot, n) for slot, n in enumerate((queries, keys, keys))]
    heads = _attend(tracer, node, parts, _cached(node, 3, 4), counts)
    tracer.follow(node, 10, heads)  # This input is the bias of the scores.
    tracer.follow(node, 11, heads.ravel())  # This input is each head's attention sink.


def projecting(tracer: Tracer, node: ir.Node) -> None:
    """onnxruntime's Attention holds the three projections as one weight."""
    if (layer := tracer.layers.get((node, 1))) is None or _cached(node, 4):
        return
    line = dense_outputs(tracer, layer)
    tracer.follow(node, 2, line)
    sizes = node.attributes.get_ints("qkv_hidden_sizes", [len(line) // 3] * 3)
    heads = node.attributes.get_int("num_heads", 1)
    parts = [part.reshape(heads, -1) for part in np.split(line, np.cumsum(sizes[:2]))]
    tracer.follow(node, 5, _attend(tracer, node, parts, False, ("num_heads", "qkv_hidden_sizes")))


def rotary(tracer: Tracer, node: ir.Node) -> None:
    shape = tracer.shape(required(node, 0))
    if len(shape) == 4:
        tracer.give(node.outputs[0], tracer.merge(tracer.take(node), (0, 2, 3), node))
        return
    size = 2 * tracer.shape(required(node, 2))[-1]  # A head has two channels per angle.
    heads = _by_head(tracer, node, 0, node.attributes.get_int("num_heads") or shape[-1] // size)
    tracer.tie(heads, heads[:, :1])
    tracer.cut(cut_count, heads, node, "num_heads")
    tracer.give(node.outputs[0], along(heads, -1, 3))


RULES: dict[str, Rule] = {
    "Attention": standard,
    "RotaryEmbedding": rotary,
    f"{CONTRIB}.Attention": projecting,
    f"{CONTRIB}.GroupQueryAttention": grouped_query,
    f"{CONTRIB}.MultiHeadAttention": multi_head,
    f"{CONTRIB}.RotaryEmbedding": rotary,
}
