"""Tensors that stay in a file, and take memory only while an array of them is held.

A big model keeps all large tensors in files, so its passes need memory for one at a time.
"""

import gc
import mmap
import os
import tempfile
import threading
import weakref
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import onnx_ir as ir

from onnxshrink.graph.meta import MetaKey
from onnxshrink.utils.arrays import Array

#: A model with more bytes of weights than this is big, and so is all that is made from it.
BIG = 500_000_000
#: Smaller tensors always stay in memory.
LARGE = 1 << 16
#: Whether a graph belongs to a model that was big when it was loaded.
IN_BIG_MODEL = MetaKey("big", False)
_SCRATCH_FILE = 1 << 27


def viewed(content: Array, dtype: ir.DataType, shape: ir.Shape) -> ir.TensorProtocol:
    """The tensor of which these are the raw bytes, without a copy."""
    if dtype.bitwidth < 8:
        return ir.PackedTensor(content, dtype, shape=shape)
    return ir.Tensor(content.view(dtype.numpy()).reshape(shape.numpy()), dtype)


@dataclass(eq=False)
class _Span:
    """Some bytes of a mapped file."""

    pages: mmap.mmap
    offset: int
    size: int
    owner: _Scratch | None = None  # The span keeps its scratch file alive.

    def read(self) -> Array:
        content = np.frombuffer(self.pages, np.uint8, self.size, self.offset)
        if hasattr(self.pages, "madvise"):
            # The system keeps the pages in its cache, from where they come back at little cost.
            lead = self.offset % mmap.PAGESIZE
            extent = self.offset - lead, lead + self.size
            weakref.finalize(content, self.pages.madvise, mmap.MADV_DONTNEED, *extent)
        return content

    def tensor(self, like: ir.TensorProtocol) -> ir.TensorProtocol:
        dtype, shape = like.dtype, ir.Shape(like.shape.numpy(), frozen=True)
        return ir.LazyTensor(
            lambda: viewed(self.read(), dtype, shape), dtype, shape, name=like.name
        )


#: The spans that lie in files of the user's.
_FILES: weakref.WeakKeyDictionary[_Span, Path] = weakref.WeakKeyDictionary()


def mapped(pages: mmap.mmap, offset: int, like: ir.TensorProtocol, file: Path) -> ir.TensorProtocol:
    """A tensor with the content at ``offset`` of ``pages``, which map ``file``."""
    span = _Span(pages, offset, like.nbytes)
    _FILES[span] = file
    return span.tensor(like)


def release(file: Path) -> None:
    """Unmap a file, which Windows cannot replace otherwise. Its tensors move to scratch files.

    If those have no room, the file stays mapped, which other systems do not mind.
    """
    gc.collect()  # Graphs hold cycles, and a discarded one would keep the file mapped.
    with suppress(OSError):
        for span in [span for span, place in _FILES.items() if place == file]:
            copy = _Scratch.store(span.read().data)
            span.pages, span.offset, span.owner = copy.pages, copy.offset, copy.owner
            del _FILES[span]


class _Scratch:
    """A nameless file, which is deleted with the last tensor in it or when the process ends."""

    def __init__(self, size: int) -> None:
        self.file, self.used = tempfile.TemporaryFile(), 0  # noqa: SIM115
        weakref.finalize(self, self.file.raw.close)
        self.file.truncate(size)
        self.pages = mmap.mmap(self.file.fileno(), size, access=mmap.ACCESS_READ)

    @classmethod
    def store(cls, content: memoryview) -> _Span:
        writer, size = (os.getpid(), threading.get_ident()), content.nbytes
        scratch = _FILLING.get(writer)
        if scratch is None or scratch.used + size > len(scratch.pages):
            scratch = _FILLING[writer] = cls(max(size, _SCRATCH_FILE))
        offset = scratch.file.seek(scratch.used)
        scratch.used += size + -size % mmap.PAGESIZE
        scratch.file.write(content)
        scratch.file.flush()
        return _Span(scratch.pages, offset, size, scratch)


#: The scratch file that each process and thread is filling. No two write to the same file.
_FILLING: weakref.WeakValueDictionary[tuple[int, int], _Scratch] = weakref.WeakValueDictionary()


def paged(tensor: ir.TensorProtocol) -> ir.TensorProtocol:
    """The tensor in a scratch file; or as it is, if it is small or the disk has no room."""
    if tensor.dtype == ir.DataType.STRING or isinstance(tensor, ir.LazyTensor):
        return tensor
    with suppress(OSError):
        if tensor.nbytes >= LARGE:
            return _Scratch.store(raw_bytes(tensor)).tensor(tensor)
    return tensor


def raw_bytes(tensor: ir.TensorProtocol) -> memoryview:
    """The tensor's bytes as a file holds them, without a copy where that is possible."""
    if tensor.dtype.bitwidth < 8:
        return memoryview(tensor.tobytes())
    return np.ascontiguousarray(tensor.numpy()).reshape(-1).view(np.uint8).data


def page_out(value: ir.Value) -> None:
    """Move an initializer out of memory, if it belongs to a big model."""
    if value.const_value is not None and IN_BIG_MODEL.get(value.graph):
        value.const_value = paged(value.const_value)
