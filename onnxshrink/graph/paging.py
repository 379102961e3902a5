"""Tensors that stay in a file, and take memory only while an array of them is held.

A big model keeps all of its large tensors so, and its passes then need room for one at a time.
"""

from __future__ import annotations

import mmap
import os
import tempfile
import threading
import weakref
from contextlib import suppress

import numpy as np
import onnx_ir as ir

from onnxshrink.arrays import Array

#: A model with more bytes of weights than this is big, and so is all that is made from it.
BIG = 500_000_000
#: Smaller tensors always stay in memory.
LARGE = 1 << 16
_SCRATCH_FILE = 1 << 27


def mark_big(model: ir.Model) -> None:
    for graph in model.graphs():
        graph.meta["big"] = True


def is_marked(graph: ir.Graph | None) -> bool:
    return graph is not None and bool(graph.meta.get("big"))


def viewed(content: Array, dtype: ir.DataType, shape: ir.Shape) -> ir.TensorProtocol:
    """The tensor of which these are the raw bytes, without a copy."""
    if dtype.bitwidth < 8:
        return ir.PackedTensor(content, dtype, shape=shape)
    return ir.Tensor(content.view(dtype.numpy()).reshape(shape.numpy()), dtype)


def mapped(
    pages: mmap.mmap, offset: int, like: ir.TensorProtocol, owner: object = None
) -> ir.TensorProtocol:
    """A tensor with the content at ``offset``. It keeps ``owner`` alive."""
    dtype, shape, size = like.dtype, ir.Shape(like.shape.numpy(), frozen=True), like.nbytes

    def view(_: object = owner) -> ir.TensorProtocol:
        content = np.frombuffer(pages, np.uint8, size, offset)
        if hasattr(pages, "madvise"):
            # The system keeps the pages in its cache, from where they come back at little cost.
            lead = offset % mmap.PAGESIZE
            weakref.finalize(content, pages.madvise, mmap.MADV_DONTNEED, offset - lead, lead + size)
        return viewed(content, dtype, shape)

    return ir.LazyTensor(view, dtype, shape, name=like.name)


class _Scratch:
    """A nameless file, which goes with the last tensor in it or with the process."""

    def __init__(self, size: int) -> None:
        self.file, self.used = tempfile.TemporaryFile(), 0  # noqa: SIM115
        weakref.finalize(self, self.file.raw.close)
        self.file.truncate(size)
        self.pages = mmap.mmap(self.file.fileno(), size, access=mmap.ACCESS_READ)

    @classmethod
    def with_room(cls, size: int) -> _Scratch:
        writer = os.getpid(), threading.get_ident()
        scratch = _FILLING.get(writer)
        if scratch is None or scratch.used + size > len(scratch.pages):
            scratch = _FILLING[writer] = cls(max(size, _SCRATCH_FILE))
        return scratch


#: By process and thread, so that no two write to the same file.
_FILLING: weakref.WeakValueDictionary[tuple[int, int], _Scratch] = weakref.WeakValueDictionary()


def paged(tensor: ir.TensorProtocol) -> ir.TensorProtocol:
    """The tensor in a scratch file; or as it is, if it is small or the disk has no room."""
    if tensor.dtype == ir.DataType.STRING or isinstance(tensor, ir.LazyTensor):
        return tensor
    with suppress(OSError):
        if tensor.nbytes >= LARGE:
            scratch = _Scratch.with_room(tensor.nbytes)
            offset = scratch.file.seek(scratch.used)
            scratch.used += tensor.nbytes + -tensor.nbytes % mmap.PAGESIZE
            scratch.file.write(raw_bytes(tensor))
            scratch.file.flush()
            return mapped(scratch.pages, offset, tensor, scratch)
    return tensor


def raw_bytes(tensor: ir.TensorProtocol) -> memoryview:
    """As a file holds them, and without a copy where that is possible."""
    if tensor.dtype.bitwidth < 8:
        return memoryview(tensor.tobytes())
    return np.ascontiguousarray(tensor.numpy()).reshape(-1).view(np.uint8).data


def page_out(value: ir.Value) -> None:
    """Move an initializer out of memory, if it belongs to a big model."""
    if value.const_value is not None and is_marked(value.graph):
        value.const_value = paged(value.const_value)
