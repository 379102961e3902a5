"""Matrix products and normalisation layers."""

from typing import Literal

import torch
from torch import Tensor
from torch.nn import functional as F

from onnxshrink.graph.edit import CONTRIB
from onnxshrink.train.ops.table import op
from onnxshrink.train.tensors import full_precision


@op("MatMul")
@op("FusedMatMul", CONTRIB)
def matmul(
    a: Tensor,
    b: Tensor,
    *,
    alpha: float = 1.0,
    transA: int = 0,
    transB: int = 0,
    transBatchA: Literal[0] = 0,
    transBatchB: Literal[0] = 0,
) -> Tensor:
    y = (a.mT if transA and a.ndim > 1 else a) @ (b.mT if transB and b.ndim > 1 else b)
    return y if alpha == 1 else alpha * y


@op("Gemm")
def gemm(
    a: Tensor,
    b: Tensor,
    c: Tensor | None = None,
    *,
    alpha: float = 1.0,
    beta: float = 1.0,
    transA: int = 0,
    transB: int = 0,
    broadcast: int = 0,
) -> Tensor:
    if c is not None and a.ndim == 2:
        return torch.addmm(c, a.T if transA else a, b.T if transB else b, beta=beta, alpha=alpha)
    y = matmul(a, b, alpha=alpha, transA=transA, transB=transB)
    return y if c is None or not beta else y + beta * c


@op("Einsum")
def einsum(*inputs: Tensor, equation: str) -> Tensor:
    return torch.einsum(equation.replace(" ", ""), *inputs)


@op("BatchNormalization")
def batch_normalization(
    x: Tensor,
    scale: Tensor,
    bias: Tensor,
    mean: Tensor,
    variance: Tensor,
    *,
    epsilon: float = 1e-5,
    momentum: float = 0.9,
    training_mode: Literal[0] = 0,
    spatial: Literal[1] = 1,
    is_test: int = 1,
) -> Tensor:
    """Always normalises by the stored statistics, as the deployed model will."""
    if mean.requires_grad or variance.requires_grad:
        # torch's kernel has no gradient for the statistics.
        y = (x.movedim(1, -1) - mean) * (variance + epsilon).rsqrt() * scale + bias
        return y.movedim(-1, 1)
    return F.batch_norm(x, mean, variance, scale, bias, eps=epsilon)


@op("GroupNormalization")
def group_normalization(
    x: Tensor,
    scale: Tensor,
    bias: Tensor,
    *,
    num_groups: int,
    epsilon: float = 1e-5,
    stash_type: int = 1,
) -> Tensor:
    if (share := x.shape[1] // len(scale)) > 1:  # Before opset 21 they hold one number a group.
        scale, bias = scale.repeat_interleave(share), bias.repeat_interleave(share)
    return torch.group_norm(x, num_groups, scale, bias, epsilon)


@op("InstanceNormalization")
def instance_normalization(
    x: Tensor, scale: Tensor, bias: Tensor, *, epsilon: float = 1e-5
) -> Tensor:
    return group_normalization(x, scale, bias, num_groups=x.shape[1], epsilon=epsilon)


@op("LayerNormalization", outputs=3)
def layer_normalization(
    x: Tensor,
    scale: Tensor,
    bias: Tensor | None = None,
    *,
    axis: int = -1,
    epsilon: float = 1e-5,
    stash_type: int = 1,
) -> tuple[Tensor, Tensor, Tensor]:
    shape = x.shape[axis:]
    if scale.shape == shape and (bias is None or bias.shape == shape):
        return torch.native_layer_norm(x.to(scale.dtype), shape, scale, bias, epsilon)
    y, mean, inverse_deviation = torch.native_layer_norm(x, shape, None, None, epsilon)
    return y * scale if bias is None else y * scale + bias, mean, inverse_deviation


@op("RMSNormalization")
@op("SimplifiedLayerNormalization")
def rms_normalization(
    x: Tensor, scale: Tensor, *, axis: int = -1, epsilon: float = 1e-5, stash_type: int = 1
) -> Tensor:
    return F.rms_norm(full_precision(x), list(x.shape[axis:]), eps=epsilon).to(x.dtype) * scale


@op("SkipLayerNormalization", CONTRIB, outputs=4)
def skip_layer_normalization(
    x: Tensor,
    skip: Tensor,
    gamma: Tensor,
    beta: Tensor | None = None,
    bias: Tensor | None = None,
    *,
    epsilon: float = 1e-12,
) -> tuple[Tensor, ...]:
    total = x + skip if bias is None else x + skip + bias
    return *layer_normalization(total, gamma, beta, epsilon=epsilon), total


@op("SkipSimplifiedLayerNormalization", CONTRIB, outputs=4)
def skip_rms_normalization(
    x: Tensor, skip: Tensor, gamma: Tensor, bias: Tensor | None = None, *, epsilon: float = 1e-12
) -> tuple[Tensor, ...]:
    total = x + skip if bias is None else x + skip + bias
    inverse = (full_precision(total).square().mean(-1, True) + epsilon).rsqrt()
    return (total * inverse).to(total.dtype) * gamma, torch.zeros_like(inverse), inverse, total


@op("LRN")
def local_response_normalization(
    x: Tensor, *, size: int, alpha: float = 1e-4, beta: float = 0.75, bias: float = 1.0
) -> Tensor:
    squares = F.pad(full_precision(x).square().movedim(1, -1), ((size - 1) // 2, size // 2))
    energy = squares.unfold(-1, size, 1).mean(-1).movedim(-1, 1)
    return (x / (bias + alpha * energy).pow(beta)).to(x.dtype)
