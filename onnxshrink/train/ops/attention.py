"""Attention and rotary position embedding."""

from typing import Literal

import onnx_ir as ir
import torch
from torch import Tensor
from torch.nn import functional as F

from onnxshrink.train.ops.table import op


def _split_heads(x: Tensor, heads: int) -> Tensor:
    """[batch, tokens, heads x size] to [batch, heads, tokens, size]."""
    return x if x.ndim == 4 else torch.unflatten(x, 2, (heads, -1)).transpose(1, 2)


def _join_heads(x: Tensor, like: Tensor) -> Tensor:
    return x if like.ndim == 4 else x.transpose(1, 2).flatten(2)


def _bias(q: Tensor, keys: int, mask: Tensor | None, allowed: list[Tensor]) -> Tensor | None:
    """One additive mask from the graph's mask and further boolean ones."""
    if mask is None and not allowed:
        return None
    bias = q.new_zeros(1, 1, 1, keys)
    if mask is not None:
        mask = torch.where(mask, 0.0, -torch.inf) if mask.dtype == torch.bool else mask
        bias = bias + F.pad(mask.to(q.dtype), (0, keys - mask.shape[-1]), value=-torch.inf)
    for rule in allowed:
        bias = torch.where(rule, bias, -torch.inf)
    return bias


@op("Attention", outputs=4)
def attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    mask: Tensor | None = None,
    past_key: Tensor | None = None,
    past_value: Tensor | None = None,
    key_lengths: Tensor | None = None,
    *,
    is_causal: int = 0,
    kv_num_heads: int = 0,
    left_window_size: int = -1,
    q_num_heads: int = 0,
    qk_matmul_output_mode: Literal[0, 1, 2, 3] = 0,
    right_window_size: int = -1,
    scale: float | None = None,
    softcap: float = 0.0,
    softmax_precision: int = 0,
    node: ir.Node,
) -> tuple[Tensor, ...]:
    q = _split_heads(query, q_num_heads)
    k, v = _split_heads(key, kv_num_heads), _split_heads(value, kv_num_heads)
    position = torch.arange(q.shape[2], device=q.device)[:, None]
    if past_key is not None and past_value is not None:
        k, v = torch.cat([past_key, k], 2), torch.cat([past_value, v], 2)
        position = position + past_key.shape[2]
    present = k, v

    keys, allowed = torch.arange(k.shape[2], device=q.device), []
    if key_lengths is not None:
        key_lengths = key_lengths.reshape(-1, 1, 1, 1)
        position = position + key_lengths - q.shape[2]
        allowed.append(keys < key_lengths)
    if is_causal or right_window_size >= 0:
        allowed.append(keys <= position + (0 if is_causal else right_window_size))
    if left_window_size >= 0:
        allowed.append(keys >= position - left_window_size)
    bias = _bias(q, len(keys), mask, allowed)

    if (share := q.shape[1] // k.shape[1]) > 1:
        k, v = k.repeat_interleave(share, 1), v.repeat_interleave(share, 1)
    if not softcap and len(node.outputs) < 4:
        y = F.scaled_dot_product_attention(q, k, v, bias, scale=scale)
        return _join_heads(y, query), *present

    scores = q @ k.mT * (q.shape[3] ** -0.5 if scale is None else scale)
    capped = softcap * torch.tanh(scores / softcap) if softcap else scores
    masked = capped if bias is None else capped + bias
    blind = masked.isneginf().all(-1, keepdim=True)
    shares = masked.masked_fill(blind, 0).softmax(-1).masked_fill(blind, 0)
    stage = (scores, capped, masked, shares)[qk_matmul_output_mode]
    return _join_heads(shares @ v, query), *present, stage


@op("RotaryEmbedding")
def rotary_embedding(
    x: Tensor,
    cos: Tensor,
    sin: Tensor,
    positions: Tensor | None = None,
    *,
    interleaved: int = 0,
    num_heads: int = 0,
    rotary_embedding_dim: int = 0,
) -> Tensor:
    heads = _split_heads(x, num_heads)
    width = rotary_embedding_dim or heads.shape[3]
    if positions is not None:
        cos, sin = cos[positions], sin[positions]
    cos, sin = cos[:, None, :, : width // 2], sin[:, None, :, : width // 2]
    pairs, axis = ((-1, 2), -1) if interleaved else ((2, -1), -2)
    a, b = torch.unflatten(heads[..., :width], -1, pairs).unbind(axis)
    turned = torch.stack([cos * a - sin * b, sin * a + cos * b], axis).flatten(-2)
    return _join_heads(torch.cat([turned, heads[..., width:]], -1), x)
