"""Operators that work along axes: reductions, running sums, softmax and ranking."""

from collections.abc import Callable
from typing import Literal

import onnx_ir as ir
import torch
from torch import Tensor

from onnxshrink.train.ops.layout import flatten
from onnxshrink.train.ops.table import Ints, op
from onnxshrink.train.tensors import full_precision


def _extreme(x: Tensor, largest: bool, axes: list[int]) -> Tensor:
    if x.numel():
        return x.amax(axes, True) if largest else x.amin(axes, True)
    if x.is_floating_point():
        neutral: float = -torch.inf if largest else torch.inf
    elif x.dtype == torch.bool:
        neutral = not largest
    else:
        neutral = torch.iinfo(x.dtype).min if largest else torch.iinfo(x.dtype).max
    return torch.full_like(x.sum(axes, True), neutral, dtype=x.dtype)


def _product(x: Tensor, axes: list[int]) -> Tensor:
    for axis in axes:
        x = x.prod(axis, True)
    return x


def _real(x: Tensor) -> Tensor:
    return x if x.is_floating_point() else x.double()


# Each keeps the reduced axes.
_REDUCTIONS: dict[str, Callable[[Tensor, list[int]], Tensor]] = {
    "ReduceL1": lambda x, axes: x.abs().sum(axes, True),
    "ReduceL2": lambda x, axes: torch.linalg.vector_norm(_real(x), 2, axes, True),
    "ReduceLogSum": lambda x, axes: x.sum(axes, True).log(),
    "ReduceLogSumExp": lambda x, axes: full_precision(x).logsumexp(axes, True).to(x.dtype),
    "ReduceMax": lambda x, axes: _extreme(x, True, axes),
    "ReduceMean": lambda x, axes: _real(x).mean(axes, True),
    "ReduceMin": lambda x, axes: _extreme(x, False, axes),
    "ReduceProd": _product,
    "ReduceSum": lambda x, axes: x.sum(axes, True),
    "ReduceSumSquare": lambda x, axes: x.square().sum(axes, True),
}


def _reduction(function: Callable[[Tensor, list[int]], Tensor]) -> Callable[..., Tensor]:
    def reduce(
        x: Tensor, axes: Ints | None = None, *, keepdims: int = 1, noop_with_empty_axes: int = 0
    ) -> Tensor:
        if not axes and (noop_with_empty_axes or not x.ndim):
            # Over no axis, the element-wise part (a square, a logarithm) still applies.
            return reduce(x[None], [0], keepdims=0)
        over = list(axes or range(x.ndim))
        y = function(x, over)
        y = y if x.is_floating_point() else y.to(x.dtype)
        return y if keepdims else y.squeeze(over)

    return reduce


def _position(function: Callable[[Tensor, int, bool], Tensor]) -> Callable[..., Tensor]:
    def find(x: Tensor, *, axis: int = 0, keepdims: int = 1, select_last_index: int = 0) -> Tensor:
        if select_last_index:
            return x.shape[axis] - 1 - function(x.flip(axis), axis, bool(keepdims))
        return function(x, axis, bool(keepdims))

    return find


for _name in _REDUCTIONS:
    op(_name)(_reduction(_REDUCTIONS[_name]))
op("ArgMax")(_position(torch.argmax))
op("ArgMin")(_position(torch.argmin))


@op("CumSum")
def cum_sum(x: Tensor, axis: int, *, exclusive: int = 0, reverse: int = 0) -> Tensor:
    if reverse:
        return cum_sum(x.flip(axis), axis, exclusive=exclusive).flip(axis)
    if exclusive:
        first = torch.zeros_like(x.narrow(axis, 0, 1))
        x = torch.cat([first, x.narrow(axis, 0, x.shape[axis] - 1)], axis)
    return x.cumsum(axis, dtype=x.dtype)


@op("TopK", outputs=2)
def top_k(
    x: Tensor, k: int, *, axis: int = -1, largest: int = 1, sorted: int = 1
) -> tuple[Tensor, Tensor]:
    # ONNX breaks ties by position, which torch.topk does not promise.
    values, positions = x.sort(dim=axis, descending=bool(largest), stable=True)
    return values.narrow(axis, 0, k), positions.narrow(axis, 0, k)


@op("Softmax", since=13)
@op("LogSoftmax", since=13)
def softmax(x: Tensor, *, axis: int = -1, node: ir.Node) -> Tensor:
    return x.softmax(axis) if node.op_type == "Softmax" else x.log_softmax(axis)


@op("Softmax")
@op("LogSoftmax")
def softmax_of_flattened(x: Tensor, *, axis: int = 1, node: ir.Node) -> Tensor:
    return softmax(flatten(x, axis=axis), node=node).reshape(x.shape)


@op("LpNormalization")
def lp_normalization(x: Tensor, *, axis: int = -1, p: Literal[1, 2] = 2) -> Tensor:
    norm: Tensor = torch.linalg.vector_norm(x, p, axis, True)
    return x / norm.masked_fill(norm == 0, 1)
