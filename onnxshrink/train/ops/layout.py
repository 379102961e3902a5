"""Operators that read shapes, make tensors from them, or move elements without changing them."""

import math
from typing import Literal

import numpy as np
import onnx_ir as ir
import torch
from torch import Tensor
from torch.nn import functional as F

from onnxshrink.train.ops.table import Ints, op


@op("Shape")
def shape_of(x: Tensor, *, start: int = 0, end: int | None = None) -> Tensor:
    return torch.tensor(x.shape[start:end], dtype=torch.int64, device="cpu")


@op("Size")
def size_of(x: Tensor) -> Tensor:
    return torch.tensor(x.numel(), device="cpu")


@op("ConstantOfShape")
def constant_of_shape(shape: Ints, *, value: Tensor | None = None, device: torch.device) -> Tensor:
    if value is None:
        return torch.zeros(shape, dtype=torch.float32, device=device)
    return torch.full(shape, value.item(), dtype=value.dtype, device=device)


@op("Range")
def arange(
    start: Tensor, limit: Tensor, delta: Tensor, *, stash_type: int = 1, device: torch.device
) -> Tensor:
    first, last, step = start.item(), limit.item(), delta.item()
    count = max(math.ceil((last - first) / step), 0)
    wide = torch.float64 if start.is_floating_point() else torch.int64
    return (first + step * torch.arange(count, dtype=wide, device=device)).to(start.dtype)


@op("Reshape")
def reshape(x: Tensor, shape: Ints, *, allowzero: int = 0) -> Tensor:
    return x.reshape([n if n or allowzero else x.shape[i] for i, n in enumerate(shape)])


@op("Flatten")
def flatten(x: Tensor, *, axis: int = 1) -> Tensor:
    return x.reshape(math.prod(x.shape[:axis]), math.prod(x.shape[axis:]))


@op("Squeeze")
def squeeze(x: Tensor, axes: Ints | None = None) -> Tensor:
    return x.squeeze(list(axes)) if axes else x.squeeze()


@op("Unsqueeze")
def unsqueeze(x: Tensor, axes: Ints) -> Tensor:
    for axis in sorted(axis % (x.ndim + len(axes)) for axis in axes):
        x = x.unsqueeze(axis)
    return x


@op("Transpose")
def transpose(x: Tensor, *, perm: Ints | None = None) -> Tensor:
    return x.permute(list(perm or reversed(range(x.ndim))))


@op("Expand")
def expand(x: Tensor, shape: Ints) -> Tensor:
    return x.expand(np.broadcast_shapes(x.shape, shape))


@op("Tile", since=6)
def tile(x: Tensor, repeats: Ints) -> Tensor:
    return x.repeat(repeats)


@op("Concat")
def concat(*inputs: Tensor, axis: int) -> Tensor:
    return torch.cat(inputs, axis)


@op("Split", outputs=None)
def split(
    x: Tensor, split: Ints | None = None, *, axis: int = 0, num_outputs: int = 0, node: ir.Node
) -> tuple[Tensor, ...]:
    if not split:
        length, parts = x.shape[axis], len(node.outputs)
        size = -(-length // parts)
        split = [max(min(size, length - part * size), 0) for part in range(parts)]
    return x.split_with_sizes(split, axis)


@op("Slice")
def slice_(
    x: Tensor, starts: Ints, ends: Ints, axes: Ints | None = None, steps: Ints | None = None
) -> Tensor:
    axes, steps = axes or range(len(starts)), steps or [1] * len(starts)
    for start, end, axis, step in zip(starts, ends, axes, steps, strict=True):
        length = x.shape[axis]
        start, end, _ = slice(max(start, -length), end, step).indices(length)
        if step < 0:
            x, start, end, step = x.flip(axis), length - 1 - start, length - 1 - end, -step
        x = x[(slice(None),) * (axis % x.ndim) + (slice(start, end, step),)]
    return x


@op("Pad", since=2)
def pad(
    x: Tensor,
    pads: Ints,
    value: float | None = None,
    axes: Ints | None = None,
    *,
    mode: Literal["constant", "reflect", "edge", "wrap"] = "constant",
) -> Tensor:
    axes = axes or range(x.ndim)
    sides = {axis % x.ndim: (pads[i], pads[i + len(axes)]) for i, axis in enumerate(axes)}
    if mode == "constant":
        amounts = [n for axis in reversed(range(x.ndim)) for n in sides.get(axis, (0, 0))]
        # Growing comes first, because a crop may reach into the other side's padding.
        for part in ([max(n, 0) for n in amounts], [min(n, 0) for n in amounts]):
            x = F.pad(x, part, value=value or 0) if any(part) else x
        return x
    for axis, (before, after) in sides.items():
        if before or after:
            kept = np.arange(max(-before, 0), x.shape[axis] - max(-after, 0))
            source = np.pad(kept, (max(before, 0), max(after, 0)), mode)
            x = x.index_select(axis, torch.from_numpy(source).to(x.device))
    return x


@op("Trilu")
def trilu(x: Tensor, k: int | None = None, *, upper: int = 1) -> Tensor:
    return x.triu(k or 0) if upper else x.tril(k or 0)


@op("DepthToSpace")
def depth_to_space(x: Tensor, *, blocksize: int, mode: Literal["DCR", "CRD"] = "DCR") -> Tensor:
    if mode == "DCR":
        x = torch.unflatten(x, 1, (blocksize**2, -1)).transpose(1, 2).flatten(1, 2)
    return F.pixel_shuffle(x, blocksize)


@op("SpaceToDepth")
def space_to_depth(x: Tensor, *, blocksize: int, mode: Literal["DCR", "CRD"] = "DCR") -> Tensor:
    y = F.pixel_unshuffle(x, blocksize)
    if mode == "DCR":
        y = torch.unflatten(y, 1, (-1, blocksize**2)).transpose(1, 2).flatten(1, 2)
    return y
