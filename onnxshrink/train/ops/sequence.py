"""Sequences of tensors, which exporters write for `chunk` and `unbind`. They are Python lists."""

import torch
from torch import Tensor

from onnxshrink.train.ops.table import op


@op("SequenceEmpty")
def sequence_empty(*, dtype: int = 1) -> list[Tensor]:
    return []


@op("SequenceConstruct")
def sequence_construct(*inputs: Tensor) -> list[Tensor]:
    return list(inputs)


@op("SequenceInsert")
def sequence_insert(items: list[Tensor], x: Tensor, position: int | None = None) -> list[Tensor]:
    at = len(items) if position is None else position
    return [*items[:at], x, *items[at:]]


@op("SequenceAt")
def sequence_at(items: list[Tensor], position: int) -> Tensor:
    return items[position]


@op("SequenceLength")
def sequence_length(items: list[Tensor]) -> Tensor:
    return torch.tensor(len(items), device="cpu")


@op("SplitToSequence")
def split_to_sequence(
    x: Tensor, split: Tensor | None = None, *, axis: int = 0, keepdims: int = 1
) -> list[Tensor]:
    if split is None and not keepdims:
        return list(x.unbind(axis))
    return list(torch.split(x, 1 if split is None else split.tolist(), axis))


@op("ConcatFromSequence")
def concat_from_sequence(items: list[Tensor], *, axis: int, new_axis: int = 0) -> Tensor:
    return torch.stack(items, axis) if new_axis else torch.cat(items, axis)
