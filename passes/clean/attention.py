"""Writing out onnxruntime's Attention, whose one weight holds three projections.

``softmax(scale * Q K' + masks) V``, where each of Q, K and V becomes a dense layer. This covers
masks of lengths, of tokens and of pairs of tokens; causal masking; a bias of the scores; and a
growing KV cache. A node with rotary embeddings, a shared cache buffer or another mask stays.
"""

import math
from itertools import accumulate

import numpy as np
import onnx_ir as ir

from onnxshrink.graph.edit import CONTRIB, content, ints, is_constant, name_of, operand, required

from .expand import Expander, Outputs, Rule

_OPSET = 11
_BIAS, _MASK, _PAST, _SCORE_BIAS = 2, 3, 4, 5
_PARTS = ("query", "key", "value")
_HEADS_FIRST, _TOKENS_LAST, _SWAP = (0, 2, 1, 3), (0, 2, 3, 1), (0, 1, 3, 2)


def _attention(e: Expander, node: ir.Node) -> Outputs:
    weight, mask, past = required(node, 1), operand(node, _MASK), operand(node, _PAST)
    if not _is_plain(e, node):
        return None
    heads, columns = node.attributes.get_int("num_heads", 1), content(weight).shape[1]
    sizes = node.attributes.get_ints("qkv_hidden_sizes", [columns // 3] * 3)
    query, key, value = (
        _by_head(e, _projected(e, node, part, slice(end - size, end)), heads, size)
        for part, size, end in zip(_PARTS, sizes, accumulate(sizes), strict=True)
    )
    query, value = e.transposed(query, _HEADS_FIRST), e.transposed(value, _HEADS_FIRST)
    keys = _cached(e, past, 0, e.transposed(key, _HEADS_FIRST))
    values = _cached(e, past, 1, value)
    turned = e.transposed(key, _TOKENS_LAST) if past is None else e.transposed(keys, _SWAP)
    scale = node.attributes.get_float("scale", 0) or 1 / math.sqrt(sizes[0] // heads)
    scores = e.op("Mul", e.op("MatMul", query, turned), scale)
    tokens = e.size(required(node, 0), 1) if past is None else e.size(keys, 2)
    fill = node.attributes.get_float("mask_filter_value", -10000.0)
    addends = [
        # Layers that share a mask see as many tokens, and so share what it adds.
        mask and e.once((mask, fill), lambda: _padding(e, required(node, _MASK), tokens, fill)),
        _causal(e, node, tokens) if node.attributes.get_int("unidirectional", 0) else None,
        operand(node, _SCORE_BIAS),
    ]
    for addend in filter(None, addends):
        scores = e.op("Add", scores, addend)
    mixed = e.transposed(e.op("MatMul", e.op("Softmax", scores, axis=3), values), _HEADS_FIRST)
    halves = (e.along("Unsqueeze", each, 0) for each in (keys, values))
    return [e.op("Reshape", mixed, ints(0, 0, sizes[2])), e.op("Concat", *halves, axis=0)]


def _is_plain(e: Expander, node: ir.Node) -> bool:
    stored = [value for value in node.inputs[1 : _BIAS + 1] if value is not None]
    if e.opset < _OPSET or not all(map(is_constant, stored)):
        return False
    if any(node.attributes.get_int(name, 0) for name in ("do_rotary", "past_present_share_buffer")):
        return False
    if (mask := operand(node, _MASK)) is None:
        return True
    shape, given = e.shape(mask), e.shape(required(node, 0))
    # A vector may also hold where each sample starts, and is then longer than the batch.
    return bool(shape and (len(shape) in (2, 3) or (given and tuple(shape) == tuple(given[:1]))))


def _projected(e: Expander, node: ir.Node, part: str, columns: slice) -> ir.Value:
    x, weight = required(node, 0), e.part(required(node, 1), part, lambda whole: whole[:, columns])
    product = e.op("MatMul", x, weight, name=f"{name_of(node)}/{part}")
    if (bias := operand(node, _BIAS)) is None:
        return product
    return e.op("Add", product, e.part(bias, part, lambda whole: whole[columns]))


def _by_head(e: Expander, x: ir.Value, heads: int, width: int) -> ir.Value:
    return e.op("Reshape", x, ints(0, 0, heads, width // heads))


def _cached(e: Expander, past: ir.Value | None, index: int, new: ir.Value) -> ir.Value:
    """The keys or the values of all tokens so far."""
    if past is None:
        return new
    return e.op("Concat", e.op("Gather", past, np.array(index, np.int64)), new, axis=2)


def _padding(e: Expander, mask: ir.Value, tokens: ir.Value, fill: float) -> ir.Value:
    """What the mask adds to the scores, in a shape that broadcasts over the heads."""
    rank = len(e.shape(mask) or ())
    for _ in range(4 - rank):
        mask = e.along("Unsqueeze", mask, 1)
    if rank == 1:
        kept = e.op("Less", e.range(tokens), e.op("Cast", mask, to=ir.DataType.INT64))
    else:
        kept = e.op("Greater", mask, np.array(0, np.int32))
    return e.op("Where", kept, 0.0, fill)


def _causal(e: Expander, node: ir.Node, tokens: ir.Value) -> ir.Value:
    """The causal mask. It outweighs the padding mask, so that no query ever sees a later token."""
    first = e.op("Sub", tokens, e.size(required(node, 0), 1))
    queries = e.along("Unsqueeze", e.op("Range", first, tokens, np.array(1, np.int64)), 1)
    lowest = float(np.finfo(e.dtype.numpy()).min)
    return e.op("Where", e.op("Greater", e.range(tokens), queries), lowest, 0.0)


RULES: dict[tuple[str, str], Rule] = {(CONTRIB, "Attention"): _attention}
