"""Operators that read or write at positions held in a tensor."""

import math
from typing import Literal

import torch
from torch import Tensor

from onnxshrink.train.ops.table import op

Reduction = Literal["none", "add", "mul", "max", "min"]
_REDUCTIONS = {"add": "sum", "mul": "prod", "max": "amax", "min": "amin"}


def _positive(indices: Tensor, length: int) -> Tensor:
    indices = indices.long()
    return torch.where(indices < 0, indices + length, indices)


@op("Gather")
def gather(x: Tensor, indices: Tensor, *, axis: int = 0) -> Tensor:
    axis %= x.ndim
    indices = _positive(indices, x.shape[axis])
    if axis == 0 and x.ndim == 2:
        return torch.embedding(x, indices)
    picked = x.index_select(axis, indices.reshape(-1))
    return picked.reshape((*x.shape[:axis], *indices.shape, *x.shape[axis + 1 :]))


@op("GatherElements")
def gather_elements(x: Tensor, indices: Tensor, *, axis: int = 0) -> Tensor:
    return x.gather(axis, _positive(indices, x.shape[axis]))


@op("GatherND")
def gather_nd(x: Tensor, indices: Tensor, *, batch_dims: int = 0) -> Tensor:
    batch = [
        torch.arange(length, device=x.device).reshape(-1, *[1] * (indices.ndim - 2 - axis))
        for axis, length in enumerate(x.shape[:batch_dims])
    ]
    return x[(*batch, *indices.unbind(-1))]


@op("Scatter")
@op("ScatterElements")
def scatter_elements(
    x: Tensor, indices: Tensor, updates: Tensor, *, axis: int = 0, reduction: Reduction = "none"
) -> Tensor:
    indices, updates = _positive(indices, x.shape[axis]), updates.to(x.dtype)
    if reduction == "none":
        return x.scatter(axis, indices, updates)
    return x.scatter_reduce(axis, indices, updates, _REDUCTIONS[reduction])


@op("ScatterND")
def scatter_nd(
    x: Tensor, indices: Tensor, updates: Tensor, *, reduction: Reduction = "none"
) -> Tensor:
    depth = indices.shape[-1]
    rows = indices.new_zeros(indices.shape[:-1])
    for length, column in zip(x.shape, indices.unbind(-1), strict=False):
        rows = rows * length + _positive(column, length)
    table = x.reshape(math.prod(x.shape[:depth]), math.prod(x.shape[depth:]))
    updates = updates.reshape(rows.numel(), table.shape[1])
    rows = rows.reshape(-1, 1).expand(updates.shape)
    return scatter_elements(table, rows, updates, reduction=reduction).reshape(x.shape)


@op("Compress")
def compress(x: Tensor, condition: Tensor, *, axis: int | None = None) -> Tensor:
    return gather(x.flatten() if axis is None else x, condition.nonzero()[:, 0], axis=axis or 0)


@op("NonZero")
def non_zero(x: Tensor) -> Tensor:
    return x.nonzero().T


@op("OneHot")
def one_hot(indices: Tensor, depth: float, values: Tensor, *, axis: int = -1) -> Tensor:
    classes = torch.arange(int(depth), device=indices.device)
    hot = _positive(indices, int(depth))[..., None] == classes
    return torch.where(hot, values[1], values[0]).movedim(-1, axis)
