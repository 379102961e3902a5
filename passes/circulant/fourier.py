"""The ``dft`` form: ``IFFT(FFT(c) · FFT(x))`` with ONNX's DFT operator.

Inputs are real, so half of the spectrum is enough: with its inner frequencies doubled, the real
part of its inverse is the result. The complex product at each frequency is a real matrix product
with the entries ``[[re, im], [-im, re]]``.
"""

from typing import Any

import numpy as np
import onnx_ir as ir

from onnxshrink.io.opset import opset

from .emit import Emitter


def length(block: int) -> int:
    """The side of the circulant that runs. onnxruntime is fast and precise on powers of two."""
    return block if block.bit_count() == 1 else 1 << (2 * block - 1).bit_length()


def _dft(emit: Emitter, *inputs: Any, **attributes: int) -> ir.Value:
    """A DFT along axis 2 of four, which from opset 20 on is the default axis."""
    axis = {"axis": 2} if opset(emit.editor.model) < 20 else {}
    return emit("DFT", *inputs, **attributes, **axis)


def spectra(emit: Emitter, vectors: ir.Value, shape: tuple[int, ...], name: str) -> ir.Value:
    """``(frequencies, 2p, 2q)`` from ``(k, p, q)`` vectors, which node ``name`` reads."""
    block, p, q = shape
    size = length(block)
    lags = emit.lags(emit.reshape(emit.count(0, size), size, 1), block, size)
    signals = emit("Transpose", emit("Gather", vectors, lags, name=name), perm=(2, 3, 0, 1))
    half = _dft(emit, signals, onesided=1)
    inner = emit("Slice", half, emit.ints(1), emit.ints(-1), emit.ints(2))
    half = emit("Add", half, emit("Pad", inner, emit.ints(0, 0, 1, 0, 0, 0, 1, 0)))
    signed = emit("Concat", half, emit("Neg", half), axis=3)
    entries = emit("Gather", signed, np.array([[0, 1], [3, 0]]), axis=3)
    return emit.reshape(emit("Transpose", entries, perm=(2, 0, 3, 1, 4)), -1, 2 * p, 2 * q)


def convolve(
    emit: Emitter, x: ir.Value, shape: tuple[int, ...], spectrum: ir.Value, name: str
) -> ir.Value:
    """Emit the product that turns rows of ``p`` blocks, each of :func:`length`, into ``q``."""
    block, p, q = shape
    size = length(block)
    frequencies = size // 2 + 1
    x = _dft(emit, emit.reshape(x, -1, p, size, 1), onesided=1)
    x = emit.reshape(emit("Transpose", x, perm=(2, 0, 1, 3)), frequencies, -1, 2 * p)
    y = emit.reshape(emit("MatMul", x, spectrum, name=name), frequencies, -1, q, 2)
    y = _dft(emit, emit("Transpose", y, perm=(1, 2, 0, 3)), np.array(size), inverse=1)
    return emit("Gather", y, np.array(0), axis=3)
