"""The ``matmul`` form: a small real DFT written as matrix products.

A complex product needs only three real ones. With the phases ``φ = 0, 2π/3, 4π/3``::

    Σ cos(ωa + φ) cos(ωs + φ) cos(ωb - φ) = 3/4 cos ω(a + s - b)

Summed over the frequencies ``ω = 2πf/k``, the right side picks out ``b = a + s mod k``, which is
the circular convolution. So inputs and vectors are projected on about ``3k/2`` cosines, multiplied
wave by wave, and summed up again. Frequencies 0 and ``k/2`` need one phase each.

A DFT costs ``k²``, so a large block is taken apart: every ``r``-th of its rows and columns make a
circulant of side ``k / r``. A block without a good divisor is first embedded in a larger one.
"""

import math
from dataclasses import dataclass

import numpy as np
import onnx_ir as ir

from onnxshrink.layers import cost
from onnxshrink.utils.arrays import Array

from .emit import Emitter

_LARGEST_DFT = 256
_READ = 3  # A spectrum is fetched for each use, where the cosines stay in the cache.
_WAVE = 4000  # Starting the product of one wave, in the units of the cost model.


@dataclass(frozen=True)
class Split:
    """A block runs as a circulant of side ``length``, through DFTs of side ``size``."""

    length: int
    size: int

    @property
    def stride(self) -> int:
        return self.length // self.size


def _waves(size: int) -> tuple[Array, Array, Array]:
    """Each wave's frequency, its phase in thirds of a turn, and its weight in the sum."""
    frequencies = np.arange(size // 2 + 1)
    phases = np.where(2 * frequencies % size, 3, 1)
    weights = np.where(phases == 3, 8 / 3, 1) / size
    thirds = np.concatenate([np.arange(count) for count in phases])
    return frequencies.repeat(phases), thirds, weights.repeat(phases)


def _wave_count(size: int) -> int:
    return (3 * size - 1) // 2


def best_split(p: int, q: int, block: int) -> Split:
    """The split that takes the least work for ``p x q`` blocks."""

    def work(split: Split) -> float:
        inputs, outputs = p * split.stride, q * split.stride
        each = split.size * (inputs + outputs) + _READ * inputs * outputs + _WAVE
        extra_nodes = (2 if split.stride > 1 else 0) + (2 if split.length > block else 0)
        return _wave_count(split.size) * each + cost.NODE * extra_nodes

    sizes = range(2, _LARGEST_DFT + 1)
    splits = [Split(block, size) for size in sizes if block % size == 0]
    splits += [Split(size * math.ceil((2 * block - 1) / size), size) for size in sizes[6::8]]
    return min(splits, key=work)


def cosines(emit: Emitter, size: int) -> tuple[ir.Value, ir.Value]:
    """``cos(ωt + φ)`` and ``cos(ωt - φ)``, as ``(waves, size)``. Integers keep the angles exact."""
    frequencies, thirds, _ = (column[:, None].astype(np.int32) for column in _waves(size))
    turned = emit("Mul", emit.count(0, 3 * size, 3), frequencies)
    phases = emit.editor.constant(emit.before.graph, size * thirds, "c")

    def table(op_type: str) -> ir.Value:
        steps = emit.modulo(emit(op_type, turned, phases), 3 * size)
        step = np.array(2 * np.pi / (3 * size), np.float32)
        return emit("Cos", emit("Mul", emit("Cast", steps, to=ir.DataType.FLOAT), step))

    return table("Add"), table("Sub")


def spectra(
    emit: Emitter, vectors: ir.Value, shape: tuple[int, ...], forward: ir.Value, name: str
) -> ir.Value:
    """``(waves, p r, q r)`` from ``(k, p, q)`` vectors, which node ``name`` reads."""
    block, p, q = shape
    split = best_split(p, q, block)
    size, stride = split.size, split.stride
    if split == Split(block, block):
        found = emit("Einsum", vectors, forward, equation="spq,ws->wpq", name=name)
    else:
        starts = emit.reshape(emit.count(0, split.length, stride), size, 1, 1)
        lags = emit.lags(emit("Add", starts, emit.differences(stride, stride)), block, split.length)
        parts = emit("Gather", vectors, lags, name=name)
        found = emit("Einsum", parts, forward, equation="sabpq,ws->wpaqb")
        found = emit.reshape(found, -1, p * stride, q * stride)
    return emit("Mul", found, _waves(size)[2].astype(np.float32)[:, None, None])


def convolve(
    emit: Emitter,
    x: ir.Value,
    shape: tuple[int, ...],
    tables: tuple[ir.Value, ir.Value],
    spectrum: ir.Value,
    name: str,
) -> ir.Value:
    """Emit the product that turns rows of ``p`` blocks, each of the split's length, into ``q``."""
    block, p, q = shape
    split = best_split(p, q, block)
    size, stride, waves = split.size, split.stride, _wave_count(split.size)
    if stride == 1:
        x = emit("Gemm", tables[0], emit.reshape(x, -1, size), transB=1)
    else:
        x = emit("Transpose", emit.reshape(x, -1, size, stride), perm=(1, 0, 2))
        x = emit("Gemm", tables[0], emit.reshape(x, size, -1))
    y = emit("MatMul", emit.reshape(x, waves, -1, p * stride), spectrum, name=name)
    y = emit.reshape(y, waves, -1)
    if stride == 1:
        return emit("Gemm", y, tables[1], transA=1)
    y = emit.reshape(emit("Gemm", tables[1], y, transA=1), size, -1, stride)
    return emit("Transpose", y, perm=(1, 0, 2))
